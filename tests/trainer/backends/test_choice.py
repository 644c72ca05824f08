"""What `learner.backend = "auto"` comes to, and how much of a GPU a learner takes."""

import pytest

from kifumill.machine import install
from kifumill_core.config.loading import load_config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.settings_history import read_settings_history, remember_settings
from kifumill_core.system.errors import KifumillError
from tests.models import foreign_model
from trainer.backends.splitting import own_share


@pytest.mark.parametrize(
    ("settings", "facts", "framework"),
    [
        ([], {}, "chainer"),
        (["learner.gpus=[1]", "learner.precision=tf32"], {}, "chainer"),
        (["learner.backend=torch"], {}, "torch"),
        (["learner.gpus=[0,1]"], {}, "torch"),
        (["learner.precision=bf16"], {}, "torch"),
        ([], {"ranks": 2}, "torch"),
        ([], {"foreign": True}, "torch"),
    ],
)
def test_auto_is_chainer_unless_pytorch_is_needed(settings, facts, framework):
    assert load_config(None, settings).learner.framework(**facts) == framework


@pytest.mark.slow
def test_a_foreign_network_does_not_ask_for_chainer(tmp_path, monkeypatch):
    (path := tmp_path / "m.onnx").write_bytes(foreign_model().SerializeToString())
    monkeypatch.setattr(install, "chainer_installed", lambda: False)
    monkeypatch.setattr(install, "require_torch", (asked := []).append)
    install.require_learner(load_config(None, [f"learner.start_from={path}"]), tmp_path / "run", 3)
    assert asked == [3]
    with pytest.raises(KifumillError, match="needs Chainer"):
        install.require_learner(load_config(), tmp_path / "run", 3)


def test_a_run_that_recorded_chainer_goes_on_under_auto_with_no_change(tmp_path, caplog):
    run = RunFolder.create(tmp_path)
    remember_settings(run, load_config(None, ["learner.backend=chainer"]), "run", 0)
    remember_settings(run, load_config(), "run", 0)
    assert not caplog.text and len(read_settings_history(run).starts) == 1
    remember_settings(run, load_config(None, ["learner.gpus=[0,1]"]), "run", 0)
    assert 'learner.backend from "chainer" to "auto"' in caplog.text
    assert load_config(run.config).learner.framework() == "torch"


def test_a_learner_spares_two_gibibytes_of_a_gpu_or_half_of_a_crowded_one():
    assert [own_share(size << 30) / 2**30 for size in (80, 8, 3)] == [78, 6, 1.5]
