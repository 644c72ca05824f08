import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from kifumill_core.run import compilers
from kifumill_core.system.memory import Limit
from tests.delivery import wait_for

PARTS = """
import os, pathlib, sys, time
from kifumill_core.jit import kernel

@kernel
def double(x):
    return 2 * x

def note(name):
    double(1)
    pathlib.Path(f"{name}-{os.getpid()}").touch()

def meet(name, other):
    note(name)
    while not list(pathlib.Path().glob(f"{other}-*")):
        time.sleep(0.01)

def left(): meet("left", "right")
def right(): meet("right", "left")
def last(): note("last")
def endless(): meet("endless", "never")

def fatal_to_a_child():
    if sys.argv[0] != "-c":
        os.kill(os.getpid(), 9)
    note("fatal")
"""
COMMAND = """
import parts, sys
from kifumill_core.run import compilers
from kifumill_core.system.signals import stop_on_signals
compilers.most_children = lambda: 2
compilers.compile_ahead([getattr(parts, name) for name in sys.argv[1:]], stop_on_signals(), print)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    variables = os.environ | {"PYTHONPATH": paths, "KIFUMILL_CACHE": str(tmp_path / "cache")}
    started = []

    def start(*parts):
        command, pipe = [sys.executable, "-c", COMMAND, *parts], subprocess.PIPE
        options = {"stdout": pipe, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=variables, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def said(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def doers(folder, part):
    return [int(path.name.split("-")[1]) for path in folder.glob(f"{part}-*")]


@pytest.mark.slow
def test_commands_that_start_at_once_share_the_cores_and_do_each_part_once(start, tmp_path):
    commands = [start("left", "right", "last") for _ in range(3)]  # the first two must overlap
    assert "0 of 3 parts" in "".join(map(said, commands))
    (left,), (right,), (last,) = (doers(tmp_path, part) for part in ("left", "right", "last"))
    assert last in (left, right)  # two seats, so no third child
    assert said(start("left", "right", "last")) == ""

    (index,) = tmp_path.rglob("double-*.nbi")
    index.unlink()
    assert "0 of 1 parts" in said(start("last")) and index.exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_stop_does_not_wait_and_leaves_no_child(start, tmp_path, how):
    command = start("endless")
    child = psutil.Process(*wait_for(lambda: doers(tmp_path, "endless")))
    getattr(command, how)()
    assert command.wait(60) == {"terminate": 0, "kill": -9}[how]

    def is_gone():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(is_gone)


@pytest.mark.slow
def test_the_command_itself_compiles_what_a_dead_child_left(start, tmp_path):
    command = start("fatal_to_a_child")
    assert "a compiling process failed: Killed" in said(command)
    assert doers(tmp_path, "fatal") == [command.pid]


@pytest.mark.parametrize(
    ("cores", "limit", "free", "children"),
    [(16, 100, 100, 16), (16, 8, 100, 4), (16, 100, 3, 3), (16, 1, 0, 1), (1, 100, 100, 1)],
)
def test_cores_and_memory_bound_the_children(monkeypatch, cores, limit, free, children):
    memory = SimpleNamespace(available=free * compilers.CHILD_BYTES)
    monkeypatch.setattr(compilers, "usable_cores", lambda: cores)
    monkeypatch.setattr(compilers, "memory_limit", lambda: Limit(limit * compilers.CHILD_BYTES, ""))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert compilers.most_children() == children
