import hashlib
import json
import shutil
import signal
import threading

import onnx
import pytest

from generator.generate import GenerateJob
from kifumill import KifumillError, read_games
from kifumill.api.own_settings import config_for
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model
from kifumill_core.network.onnx import model_file
from kifumill_core.network.onnx.intake import read_any_model
from kifumill_core.network.onnx.trial import Source
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import ensure_first_model
from kifumill_core.run.settings_history import remember_settings
from kifumill_core.store.log import ShardLog
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.files import try_lock
from scripts.checks.harness import TINY, status_of
from tests.delivery import SAMPLES
from tests.games import assert_legal, random_game
from tests.models import foreign_model

CONFIG = load_config(TINY)


def generate(run, games, seed, model=None):
    job = GenerateJob(CONFIG, run, -1, model)
    job.play(games, seed, threading.Event(), lambda totals: None)
    return job.totals


def content(run):
    return [(game.id, game.moves, game.policy_weights.tolist()) for game in read_games(run)]


@pytest.mark.slow
def test_the_same_seed_gives_the_same_games_in_another_process(kifumill, run, tmp_path):
    command = kifumill("generate", TINY, "--dir", run, "--games", 10, "--seed", 7)
    generate(tmp_path / "again", 10, seed=7)
    assert command.wait() == 0, command.output
    assert content(run) == content(tmp_path / "again")
    assert len(content(run)) == 10
    for game in read_games(run):
        assert_legal(game)


def test_a_repeated_seed_stores_only_what_is_new(run):
    generate(run, 3, seed=7)
    totals = generate(run, 5, seed=7)
    assert (totals.games, totals.repeats, status_of(run).games) == (2, 3, 5)


def test_without_a_seed_games_differ(run):
    for _ in range(2):
        generate(run, 2, seed=None)
    assert len({tuple(game.moves) for game in read_games(run)}) == 4


@pytest.mark.slow
def test_a_seed_with_another_model_gives_new_games_that_name_it(run, tmp_path):
    (tmp_path / "mine.onnx").write_bytes(random_model(CONFIG.network, seed=99))
    generate(run, 2, seed=7)
    generate(run, 2, seed=7, model=tmp_path / "mine.onnx")
    generate(run, 1, seed=8, model=run / "models" / "000000.onnx")
    assert [game.models.max() for game in read_games(run)] == [0, 0, 1, 1, 0]
    assert len({game.id for game in read_games(run)}) == 5
    assert status_of(run).generation == 1


def trainers_run(run, *settings):
    """With a model and three games, a shard for each."""
    folder = RunFolder.create(run)
    config = load_config(TINY, ["storage.shard_mb=1e-6", *settings])
    remember_settings(folder, config, "trainer", 0)
    ensure_first_model(folder, config)
    for seed in range(3):
        GameWriter(folder, config.storage).append([random_game(seed, 10)])
    return folder


def test_generate_deletes_no_game_of_a_trainer_and_leaves_its_settings(run, caplog):
    before = trainers_run(run).config.read_text()
    config = config_for("generate", run, None, ["storage.keep_gb=1e-9", "search.simulations=2"])
    GenerateJob(config, run, -1, None).play(2, 1, threading.Event(), lambda totals: None)
    assert len(content(run)) == 5 and "storage.keep_gb is not applied" in caplog.text
    assert (run / "config.toml").read_text() == before
    assert config_for("generate", run, None, []).search.simulations == 4


def test_a_writer_stops_deleting_when_a_trainer_comes_and_the_trainer_takes_over(run):
    folder, storage = RunFolder.create(run), StorageSettings(shard_mb=1e-6, keep_gb=1e-9)
    writer = GameWriter(folder, storage)
    for seed in range(4):
        writer.append([random_game(seed, 10)])
        if seed == 1:
            folder.collector_lock.touch()
            with (trainer := ShardLog(folder, StorageSettings(keep_gb=1e-9))).transaction():
                pass
    assert len(content(run)) == 3
    with trainer.transaction():
        pass
    assert len(content(run)) == 1


@pytest.mark.parametrize("sign", ["history", "collector.lock", "checkpoints/000000000005.npz"])
def test_a_model_that_plays_in_a_trained_run_does_not_become_its_newest(run, weak_model, sign):
    folder = trainers_run(run)
    if sign != "history":
        shutil.rmtree(run / "history")
        (run / sign).touch()
    newest = (folder.models / "latest.onnx").read_bytes()
    assert generate(run, 1, seed=7, model=weak_model).games == 1
    assert folder.generations() == [0] and (folder.models / "latest.onnx").read_bytes() == newest
    game = list(read_games(run))[-1]
    digest = hashlib.sha256(weak_model.read_bytes()).hexdigest()
    assert json.loads(game.settings)["model"] == {"name": "weak.onnx", "sha256": digest}
    assert set(game.models) == {-1} and game.trainable_positions == len(game)


def test_a_large_model_plays_without_being_copied_into_the_run(tmp_path, monkeypatch):
    path, source = tmp_path / "large.onnx", Source("large.onnx", "0" * 64)
    onnx.save(foreign_model(), path, save_as_external_data=True, location="large.data")
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", 20_000)
    large = read_any_model(path)
    monkeypatch.setattr("generator.generate.read_model_to_play", lambda _: (large, source))
    assert generate(tmp_path / "new", 1, seed=7, model=path).games == 1
    (game,) = read_games(tmp_path / "new")
    assert json.loads(game.settings)["model"]["name"] == "large.onnx"
    assert RunFolder.open(tmp_path / "new").generations() == []


@pytest.fixture
def weak_model(tmp_path, monkeypatch):
    """Read in this process, which spares each test a child."""
    monkeypatch.setattr("generator.generate.read_model_to_play", _read_here)
    (path := tmp_path / "weak.onnx").write_bytes(random_model(CONFIG.network, seed=99))
    return path


def _read_here(path):
    return path.read_bytes(), Source(path.name, hashlib.sha256(path.read_bytes()).hexdigest())


def test_one_seed_is_not_played_twice_at_once(run):
    generate(run, 1, seed=1)
    with try_lock(run / "status" / "seed-7.lock"), pytest.raises(KifumillError, match="--seed"):
        generate(run, 1, seed=7)


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_games(kifumill, run):
    command = kifumill("generate", TINY, "--dir", run, "--games", 10**7)
    command.until(lambda: status_of(run).games, "games")
    assert command.stop(signal.SIGINT) == 130
    assert f"{len(content(run)):,} games with" in command.output


@pytest.mark.slow
def test_generate_goes_on_with_the_runs_tuner_unless_it_is_seeded(kifumill, run):
    options = ("--dir", run, "--games", 2, "--set", "selfplay.false_resignations=0.5")
    shutil.copy(SAMPLES / "resignation-1.json", RunFolder.create(run).status / "resignation.json")
    for seed in ((), ("--seed", 1)):
        assert kifumill("generate", TINY, *options, *seed).wait() == 0
    thresholds = [json.loads(game.settings)["resign_below"] for game in read_games(run)]
    assert thresholds == [0.3, 0.3, 0, 0]
