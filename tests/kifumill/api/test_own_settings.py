"""A run goes on with its own settings, and no start deletes its work or runs its engine unasked."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from kifumill.api.own_settings import config_for
from kifumill_core.config.loading import default_config_path, load_config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import PublishedModel, append_learner_history
from kifumill_core.run.models import ensure_first_model
from kifumill_core.run.settings_history import remember_settings, withdrawn_if_refused
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from tests.delivery import SAMPLES
from tests.games import random_game
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.descent import shape_of

CPU = default_config_path()
GPU = Path(__file__).parents[3] / "configs" / "gpu.toml"
KEEPING = ("learner.keep_checkpoints=200", "learner.keep_models=0")
ENGINE = "selfplay.opponent=usi:/opt/engine --fast"


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def start(run, command, *overrides, config=None):
    remember_settings(run, found := config_for(command, run.path, config, overrides), command, 0)
    return found


def fill(run, checkpoints=1, models=2):
    for number in range(checkpoints):
        run.checkpoint(number + 1).touch()
    for number in range(models):
        run.model(number).touch()
    GameWriter(run).append([random_game(0, 10)])


def become_another_user(monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)


@pytest.mark.parametrize("command", ["run", "trainer", "train", "learner", "generate"])
def test_the_folder_alone_gives_the_runs_settings_from_any_working_folder(
    run, tmp_path, monkeypatch, caplog, command
):
    monkeypatch.chdir(tmp_path)
    Path("定跡.sfen").touch()
    first = start(run, "run", *KEEPING, "selfplay.openings=定跡.sfen", "learner.learning_rate=2e-3")
    fill(run)
    monkeypatch.chdir(run.path)
    assert start(run, command) == first and not caplog.text
    changed = start(run, command, "learner.learning_rate=1e-3").learner
    assert (changed.learning_rate, changed.keep_checkpoints) == (1e-3, 200)


def test_a_config_takes_nothing_from_the_run(run):
    start(run, "run", "search.algorithm=puct")
    assert start(run, "run", config=CPU) == load_config(CPU)


def test_an_edit_of_config_toml_counts_as_a_config_does(run):
    start(run, "run", *KEEPING)
    fill(run)
    run.config.write_text(run.config.read_text().replace("\nsimulations = 32", "\nsimulations = 9"))
    assert start(run, "run").search.simulations == start(run, "run").search.simulations == 9
    run.config.write_text("learner.keep_models = 5")
    with pytest.raises(KifumillError, match="would delete models"):
        start(run, "run")


def test_a_config_toml_that_waits_in_a_new_folder_is_the_runs(tmp_path):
    (tmp_path / "config.toml").write_text("search.simulations = 7")
    assert config_for("run", tmp_path, None, []).search.simulations == 7


def test_a_side_generate_and_leave_to_be_insecure_hold_for_one_start(run):
    start(run, "trainer", "delivery.insecure=true")
    start(run, "generate", "search.simulations=1", ENGINE)
    assert start(run, "trainer") == load_config(CPU)


def test_a_learner_apart_keeps_its_settings_when_its_trainer_starts_again(run):
    start(run, "trainer", "learner.enabled=false", config=CPU)
    apart = start(run, "learner", *KEEPING, "learner.batch_size=64")
    fill(run)
    assert start(run, "trainer", "learner.enabled=false", config=CPU).learner.keep_models == 0
    assert start(run, "learner") == apart


@pytest.mark.parametrize(("has_worked", "simulations"), [(False, 7), (True, 9)])
def test_a_refused_start_leaves_the_settings_as_they_were(run, has_worked, simulations):
    start(run, "run", "search.simulations=7")
    entry = remember_settings(run, load_config(CPU, ["search.simulations=9"]), "run", 0)
    with pytest.raises(KifumillError), withdrawn_if_refused(run, entry, lambda: has_worked):
        raise KifumillError("refused")
    assert start(run, "run").search.simulations == simulations


def test_a_file_that_is_gone_is_named_with_its_setting(run, tmp_path):
    start(run, "run", f"selfplay.openings={tmp_path}/gone.sfen")
    with pytest.raises(KifumillError, match=r"gone.sfen, .* --set selfplay.openings=PATH"):
        start(run, "generate")
    start(run, "train")
    assert start(run, "run", "selfplay.openings=").selfplay.openings == ""


@pytest.mark.parametrize(
    ("command", "kept", "tighter", "things"),
    [
        ("run", "learner.keep_checkpoints=200", "learner.keep_checkpoints=3", "checkpoints"),
        ("train", "learner.keep_models=0", "learner.keep_models=100", "models"),
        ("learner", "learner.keep_models=9", "learner.keep_models=8", "models"),
        ("trainer", "storage.keep_gb=0.0", "storage.keep_gb=50.0", "games"),
        ("generate", "storage.keep_gb=2.0", "storage.keep_gb=1.0", "games"),
    ],
)
def test_only_set_can_tighten_what_is_kept(run, tmp_path, command, kept, tighter, things):
    (config := tmp_path / "tight.toml").write_text(tighter)
    start(run, command, kept)
    config_for(command, run.path, config, [])  # there is nothing to lose yet
    fill(run)
    with pytest.raises(KifumillError, match=f"delete {things} .* --set {kept} .* --set {tighter} "):
        start(run, command, config=config)
    assert start(run, command, tighter, config=config) == start(run, command, config=config)


@pytest.mark.parametrize("config", [None, CPU])
def test_a_run_with_no_record_keeps_what_it_holds(run, config):
    fill(run, checkpoints=3, models=101)
    config_for("train", run.path, config, [])
    fill(run, checkpoints=5, models=102)
    start(run, "generate")  # which records defaults for the learner
    with pytest.raises(KifumillError, match=r"keep_checkpoints=5 --set learner.keep_models=0 to"):
        start(run, "train", config=config)


def test_a_run_with_no_record_goes_on_as_its_games_and_models_show(run):
    fill(run)
    run.collector_lock.touch()
    for worker, simulations in (("node1", 200), ("generate/7", 1)):
        text = json.dumps({"search": {"simulations": simulations}, "selfplay": {"max_plies": 99}})
        game = dataclasses.replace(random_game(simulations, 10), worker=worker, settings=text)
        GameWriter(run).append([game])
    losses = dict.fromkeys(["training", "held_out", "first_held_out"])
    numbers = {"time": 0, "generation": 1, "step": 20_031, "samples": 20_031 * 64, "positions": 9}
    append_learner_history(run, PublishedModel(**numbers, **losses, learning_rate=0.001))
    start(run, "generate", "search.simulations=2")
    config = start(run, "run")
    assert (config.search.simulations, config.selfplay.max_plies) == (200, 99)
    assert (config.learner.learning_rate, config.learner.batch_size) == (0.002, 64)


def test_the_stored_samples_give_their_settings(run):
    (run.path / "history").mkdir()
    shutil.copy(SAMPLES / "settings-history-1.json", run.path / "history/settings.json")
    config = config_for("run", run.path, None, [])
    assert (config.search.simulations, config.learner.learning_rate) == (200, 0.001)
    shutil.copy(SAMPLES / "config-1.toml", run.config)
    assert config_for("run", run.path, None, []) == load_config(SAMPLES / "config-1.toml")


def test_a_run_of_the_first_release_goes_on_with_the_network_of_its_checkpoint(run):
    run.model(0).touch()
    shutil.copy(SAMPLES / "checkpoint-1.npz", run.checkpoint(5))
    saved = load_checkpoint(run).progress.network
    run.checkpoint(6).write_bytes(b"damaged")
    network = config_for("run", run.path, None, []).network
    assert shape_of(network) == shape_of(saved) != shape_of(load_config(CPU).network)
    assert run.checkpoint(6).exists()


def test_a_network_grows_only_under_a_config_that_says_so(run):
    def sizes(*overrides, config=CPU):
        return config_for("run", run.path, config, overrides).steering.sizes

    assert sizes() and not sizes("network.channels=48")
    assert sizes("network.channels=48", "steering.sizes=[[4, 64]]") == [[4, 64]]
    assert not sizes(config=SAMPLES / "config-1.toml")


def test_a_setting_of_a_later_release_is_not_dropped(run):
    start(run, "run")
    path = run.path / "history/settings.json"
    history = msgspec.json.decode(path.read_bytes())
    history["starts"][0]["settings"]["search.later"] = 1
    path.write_bytes(msgspec.json.encode(history))
    with pytest.raises(KifumillError, match=r"search\.later.*upgrade"):
        start(run, "run")


@pytest.mark.parametrize("command", ["run", "trainer", "generate"])
def test_another_users_engine_runs_only_if_it_is_named_again(run, monkeypatch, command):
    options = "selfplay.opponent_options=LogFile=/home/b/.profile"
    theirs = start(run, "run", ENGINE, options)
    assert start(run, command) == theirs
    become_another_user(monkeypatch)
    for config, named in ((None, ()), (run.config, ()), (None, (ENGINE,))):
        with pytest.raises(KifumillError, match="another user's settings"):
            config_for(command, run.path, config, named)
    assert config_for(command, run.path, None, [ENGINE, options]) == theirs
    assert config_for(command, run.path, None, ["selfplay.opponent="]) == load_config(CPU)
    assert config_for(command, run.path, CPU, []) == load_config(CPU)


MODULE = ("network.module=nets.mine:make", 'network.module_arguments=["resnet", 2, 0.5, true]')


@pytest.mark.parametrize("command", ["run", "trainer", "train", "learner"])
def test_another_users_module_is_imported_only_if_it_is_named_again(run, monkeypatch, command):
    theirs = start(run, "run", *MODULE)
    assert start(run, command) == theirs
    become_another_user(monkeypatch)
    for config, named in ((None, ()), (run.config, ()), (None, MODULE[:1]), (None, MODULE[1:])):
        with pytest.raises(KifumillError, match="its module is not imported"):
            config_for(command, run.path, config, named)
    assert config_for(command, run.path, None, MODULE) == theirs
    assert config_for("generate", run.path, None, ()) == theirs


def test_rewriting_the_settings_does_not_make_another_users_module_ours(run, monkeypatch):
    with monkeypatch.context() as patch:
        become_another_user(patch)
        start(run, "run", *MODULE, "learner.enabled=false")
    start(run, "generate")
    with pytest.raises(KifumillError, match="its module is not imported"):
        start(run, "train")
    assert start(run, "train", *MODULE) == start(run, "train")


def test_a_modules_file_is_found_again_from_another_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start(run, "train", "network.module=nets/mine.py:Net")
    monkeypatch.chdir(run.path)
    assert start(run, "train").network.module == f"{tmp_path}/nets/mine.py:Net"


def test_rewriting_the_settings_does_not_make_another_users_engine_ours(run, monkeypatch):
    with monkeypatch.context() as patch:
        become_another_user(patch)
        start(run, "run", ENGINE)
    start(run, "train", "learner.learning_rate=0.001")
    with pytest.raises(KifumillError, match="another user's settings"):
        start(run, "run")
    assert start(run, "run", ENGINE) == start(run, "run")


@pytest.mark.parametrize("engine", ["usi:./engine", "gps-1; usi:python 'engine' -q"])
def test_an_engine_named_from_another_folder_is_not_taken_for_one_here(
    run, tmp_path, monkeypatch, engine
):
    for folder in (run.path, tmp_path):
        (folder / "engine").touch()
    monkeypatch.chdir(tmp_path)
    assert start(run, "run", f"selfplay.opponent={engine}") == start(run, "run")
    monkeypatch.chdir(run.path)
    with pytest.raises(KifumillError, match=f"engine in {tmp_path}: start from that folder"):
        start(run, "run")
    assert start(run, "run", f"selfplay.opponent={engine}") == start(run, "run")


def test_the_settings_are_known_before_numpy_chooses_its_threads(run):
    start(run, "run")
    code = f"""if True:
        import pathlib, sys, kifumill.api.own_settings as own
        own.config_for("generate", pathlib.Path({str(run.path)!r}), None, [])
        sys.exit("numpy" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("is_new", [False, True])
def test_a_rate_given_with_set_counts_for_fine_tuning_and_a_configs_does_not(run, is_new):
    folder, tuning = run.path.with_name("new") if is_new else run.path, "learner.start_from=m.onnx"
    assert config_for("train", folder, CPU, [tuning]).learner.fine_tuning_rate == 0.0001
    found = config_for("train", folder, CPU, [tuning, "learner.learning_rate=0.0003"])
    assert found.learner.fine_tuning_rate == 0.0003


def test_generate_refuses_a_first_model_that_comes_too_late(run):
    ensure_first_model(run, start(run, "generate"))
    with pytest.raises(KifumillError, match="has models already"):
        config_for("generate", run.path, None, ["network.first_model=late.onnx"])


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_run_that_has_learned_keeps_its_kind_of_block_under_any_config(run, caplog, is_recorded):
    def block(*overrides):
        return config_for("run", run.path, GPU, overrides).network.block

    if is_recorded:
        start(run, "run", config=CPU)
    assert block() == "attention"
    fill(run)
    assert block() == "residual" and "keeps its residual network" in caplog.text
    assert block("network.block=attention") == "attention"  # which the learner then refuses


def test_an_attention_run_stays_one_under_a_config_that_names_no_block(run):
    start(run, "train", "network.block=attention", config=CPU)
    fill(run)
    assert start(run, "run", config=CPU).network.block == "attention"
