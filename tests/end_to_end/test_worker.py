"""`kifumill worker` beside `kifumill trainer`."""

import json
import shutil
import signal
from functools import partial

import pytest

from generator.delivery.spool import Spool
from kifumill import read_games
from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from scripts.checks.harness import TINY, status_of
from tests.delivery import SAMPLES


@pytest.fixture
def trainer(kifumill, run):
    options = ("--dir", run, "--bind", "tcp://127.0.0.1:*", "--set", "learner.enabled=false")
    return partial(kifumill, "trainer", TINY, *options)


def unfinished(spool, run):
    with Spool(spool, RunFolder.open(run).id, Config().delivery) as opened:
        return opened.load_unfinished()


@pytest.mark.slow
def test_a_stopped_workers_games_are_played_on_by_the_next(kifumill, trainer, run, tmp_path):
    (tmp_path / "start.sfen").write_text("position startpos moves 7g7f 3c3d\n")
    serving = trainer("--set", "selfplay.openings=start.sfen")
    address = serving.until(lambda: status_of(run).address, "the trainer")
    first = kifumill("worker", TINY, "--connect", address, "--set", "worker.save_seconds=3600")
    first.until(lambda: status_of(run).games, "games")
    for number in (signal.SIGUSR1, signal.SIGTERM):  # as at a time limit
        first.process.send_signal(number)
    assert first.stop() == 0, first.output
    (spool,) = tmp_path.glob("state/kifumill/spools/*")
    saved, before = unfinished(spool, run), status_of(run).games
    assert len(saved) == 8

    (tmp_path / "own.sfen").write_text("startpos moves 2g2f\n")
    second = kifumill("worker", TINY, "--connect", address, "--games", 11, "--openings", "own.sfen")
    assert second.wait() == 0, second.output
    games = {game.id: game.moves for game in read_games(run)}
    assert len(games) == status_of(run).games == before + 11
    assert all(games[game.id][: len(game)] == game.moves for game in saved)
    assert sorted(moves[0] for moves in games.values()) == ["2g2f"] * 3 + ["7g7f"] * (before + 8)


@pytest.mark.slow
def test_a_killed_workers_games_go_on_from_its_last_save(kifumill, trainer, run, tmp_path):
    trainer("--set", "search.simulations=2000")  # so that no game ends meanwhile
    spool = tmp_path / "spool"
    worker = kifumill("worker", TINY, "--connect", run, "--spool", spool)
    worker.until((spool / "unfinished.kmb").exists, "a save")
    assert worker.stop(signal.SIGKILL) == -signal.SIGKILL
    assert len(unfinished(spool, run)) == 8
    kifumill("worker", TINY, "--connect", run, "--spool", spool).until_it_says("8 unfinished")


@pytest.mark.slow
def test_a_restarted_worker_resigns_from_its_first_game(kifumill, trainer, run, tmp_path):
    spool = tmp_path / "spool"
    trainer("--set", "selfplay.false_resignations=0.5", "--set", "selfplay.played_out_share=1")
    spool.mkdir()
    shutil.copy(SAMPLES / "resignation-1.json", spool / "resignation.json")
    assert kifumill("worker", TINY, "--connect", run, "--spool", spool, "--games", 3).wait() == 0
    assert [json.loads(game.settings)["resign_below"] for game in read_games(run)] == [0.3] * 3
    assert len(json.loads((spool / "resignation.json").read_text())["counted"]) == 2 + 3


@pytest.mark.slow
def test_a_worker_outlives_its_trainers(kifumill, trainer, run):
    worker = kifumill("worker", TINY, "--connect", run, "--set", "delivery.spool_mb=0.02")
    worker.until_it_says("waiting for a trainer")
    first = trainer()
    worker.until(lambda: status_of(run).games, "games")
    assert first.stop() == 0
    worker.until(
        lambda: worker.output.count("is full") > worker.output.count("warning: play goes on"),
        "a pause",
    )

    trainer("--set", "search.simulations=3", "--set", "selfplay.max_plies=6")

    def new_games():
        games = read_games(run)
        return [game for game in games if json.loads(game.settings)["search"]["simulations"] == 3]

    (game, *_) = worker.until(new_games, "games under the new settings, from a new port")
    assert len(game) == 6
    assert worker.stop(signal.SIGKILL) == -signal.SIGKILL
    ids = [game.id for game in read_games(run)]
    assert len(ids) == len(set(ids))
    assert status_of(run).rejected_batches == 0
