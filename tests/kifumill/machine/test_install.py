import re
import sys

import pytest

from kifumill.machine import install
from kifumill_core.system.cuda import Gpu
from kifumill_core.system.errors import KifumillError


@pytest.fixture
def commands(monkeypatch):
    """What would run, in an environment with pip and without Chainer."""
    seen = []
    monkeypatch.setattr(install, "chainer_installed", lambda: False)
    monkeypatch.setattr(install, "_find_uv", lambda: None)
    monkeypatch.setattr(install, "_run", lambda words, **variables: seen.append((words, variables)))
    return seen


def on_terminal(monkeypatch, reply):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(install.typer, "confirm", lambda *_, **__: reply)


def test_without_a_terminal_the_command_is_named_and_nothing_is_installed(commands):
    with pytest.raises(KifumillError, match="run `kifumill setup`"):
        install.require_chainer()
    assert commands == []


def test_on_a_terminal_the_user_decides(commands, monkeypatch):
    on_terminal(monkeypatch, reply=False)
    with pytest.raises(KifumillError, match="run `kifumill setup`"):
        install.require_chainer()
    assert commands == []
    on_terminal(monkeypatch, reply=True)
    install.require_chainer()
    assert commands[-1][0][-1] == install.CHAINER


def test_the_old_setuptools_serves_the_build_and_stays_out_of_the_environment(commands):
    install.install_chainer()
    (fetch, _), (build, variables), _ = commands[-3:]
    assert install.OLD_SETUPTOOLS in fetch and "--no-build-isolation" in build
    assert variables == {"PYTHONPATH": fetch[fetch.index("--target") + 1]}


@pytest.mark.skipif(sys.platform != "linux", reason="the GPU runtime is for Linux")
def test_the_cpu_runtime_goes_only_once_the_gpu_one_has_arrived(commands, monkeypatch):
    monkeypatch.setattr(install, "installed_version", lambda package: "1.0")
    install.install_gpu_runtime(tensorrt=False)
    download, removal, repair = (words for words, _ in commands[-3:])
    assert install.ONNXRUNTIME_GPU in download
    assert "uninstall" in removal and removal[-1] == "onnxruntime"
    assert "--force-reinstall" in repair and repair[-1] == install.ONNXRUNTIME_GPU


def machine(monkeypatch, driver=None, capabilities=(), installed=None):
    def gpus():
        if driver is None:
            raise KifumillError("no NVIDIA driver was found")
        return [Gpu("a card", 0, capability) for capability in capabilities]

    monkeypatch.setattr(install, "visible_gpus", gpus)
    monkeypatch.setattr(install, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(install, "installed_cuda", lambda: installed)


@pytest.mark.parametrize(
    ("found", "flag", "cuda"),
    [
        ({}, None, 12),
        ({}, 13, 13),
        ({"driver": (12, 8), "capabilities": [(9, 0)]}, None, 12),
        ({"driver": (13, 0), "capabilities": [(9, 0), (7, 5)]}, None, 13),
        ({"driver": (13, 0), "capabilities": [(9, 0), (7, 0)]}, None, 12),
        ({"driver": (13, 0), "capabilities": [(9, 0)]}, 12, 12),
        ({"driver": (13, 0), "capabilities": [(9, 0)], "installed": 12}, None, 12),
    ],
)
def test_one_cuda_is_chosen_for_the_whole_stack(commands, monkeypatch, found, flag, cuda):
    machine(monkeypatch, **found)
    install.install_gpu_runtime(tensorrt=True, torch=True, cuda=flag)
    words = " ".join(word for command, _ in commands for word in command[4:])
    assert set(re.findall(r"(?:-cu|-cuda|\]==)(1\d)", words)) == {str(cuda)}
    assert install.STACKS[cuda].torch in commands[0][0]  # resolved together with the libraries


def test_a_second_cuda_is_refused_before_anything_is_installed(commands, monkeypatch):
    machine(monkeypatch, installed=12)
    with pytest.raises(KifumillError, match="give --cuda 12, or make a new environment"):
        install.install_gpu_runtime(tensorrt=False, cuda=13)
    assert commands == []


def test_a_failed_installer_is_named():
    with pytest.raises(KifumillError, match=r"exit\(3\)'` failed"):
        install._run([sys.executable, "-c", "exit(3)"])
