"""Books, their order, and goals in positions, as `generate`, workers and `run` use them."""

import signal
import threading

import pytest

from generator.generate import GenerateJob
from kifumill import KifumillError, read_games
from kifumill_core.config.loading import load_config
from kifumill_core.formats.books.openings import OpeningBook
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.root_ledger import RootLedger
from scripts.checks.harness import TINY, status_of
from tests.books import MATED, SFENS, write_book

ONCE = "selfplay.opening_order=once"
SHORT = "selfplay.max_plies=4"
SLOW, QUICK = "search.simulations=60", "search.simulations=1"
"""So that a process is caught in mid-book, and the next soon reaches the end."""


def generate(run, book, *settings, games=None, seed=None, **goal):
    config = load_config(TINY, [f"selfplay.openings={book}", *settings])
    job = GenerateJob(config, run, -1, None)
    job.play(games, seed, threading.Event(), lambda totals: None, **goal)
    assert job.totals.is_complete
    return job.totals


def starts(run):
    return sorted(game.start_sfen for game in read_games(run))


def trainable(run):
    return sum(int(game.full_search.sum()) for game in read_games(run))


def options(*settings):
    return [word for setting in settings for word in ("--set", setting)]


def test_a_seed_draws_the_roots_that_it_drew_in_the_first_release(run, tmp_path):
    book = write_book(tmp_path / "x.sfen", [MATED, *SFENS[:50]])
    generate(run, book, "selfplay.max_plies=1", games=6, seed=7)
    assert sorted(map(SFENS.index, starts(run))) == [6, 11, 14, 16, 41, 44]


@pytest.mark.slow
def test_parts_and_restarts_use_each_root_once_and_give_the_games_of_one_job(run, tmp_path):
    book = write_book(tmp_path / "x.sfen", SFENS[:100])
    assert generate(run, book, ONCE, SHORT, seed=1, part=(1, 3), games=10).roots_left == 23
    for index in (0, 1):
        assert generate(run, book, ONCE, SHORT, seed=1, part=(index, 2)).roots_left == 0
    assert generate(run, book, ONCE, SHORT, games=5).games == 0
    assert starts(run) == sorted(SFENS[:100])
    generate(tmp_path / "whole", book, ONCE, SHORT, seed=1)
    seeds = [{game.seed for game in read_games(each)} for each in (run, tmp_path / "whole")]
    assert seeds[0] == seeds[1]


def test_parts_with_one_seed_play_different_games(run):
    for index in (0, 1):
        generate(run, "", games=2, seed=1, part=(index, 2))
    assert len({tuple(game.moves) for game in read_games(run)}) == 4


@pytest.mark.slow
def test_a_killed_generate_is_followed_by_the_roots_that_it_did_not_store(kifumill, run, tmp_path):
    book = write_book(tmp_path / "x.sfen", SFENS[:200])
    command = ("generate", TINY, "--dir", run, "--openings", book, *options(ONCE, SHORT))
    first = kifumill(*command, *options(SLOW))
    first.until(lambda: status_of(run).games, "games")
    first.process.send_signal(signal.SIGSTOP)
    with pytest.raises(KifumillError, match="another `generate` is using these start positions"):
        RootLedger(RunFolder.open(run), OpeningBook(book).id, (199, 200))
    first.stop(signal.SIGKILL)
    assert len(starts(run)) < 200
    second = kifumill(*command, *options(QUICK))
    assert second.wait() == 0 and "0 start positions are left" in second.output
    assert starts(run) == sorted(SFENS[:200])


def test_positions_counts_only_those_that_can_be_trained_on(run, tmp_path):
    book = write_book(tmp_path / "x.sfen", ["startpos moves 7g7f 3c3d 2g2f 8c8d 2f2e 8d8e"])
    settings = "selfplay.max_plies=12", "selfplay.random_plies=2", "search.full_search_share=0.5"
    totals = generate(run, book, *settings, positions=100)
    assert 100 <= trainable(run) == totals.trainable < 130
    assert totals.positions == 12 * totals.games


def test_the_limit_can_count_from_the_root_however_that_is_written(run, tmp_path):
    book = write_book(tmp_path / "x.sfen", ["startpos moves 7g7f 3c3d 2g2f 8c8d 2f2e", SFENS[0]])
    with pytest.raises(KifumillError, match="an opening has 5 moves"):
        generate(run, book, SHORT, games=1)
    generate(run, book, ONCE, SHORT, "selfplay.limit_from_root=true")
    games = sorted((len(game), game.ending) for game in read_games(run))
    assert games == [(4, "move_limit"), (9, "move_limit")]


@pytest.mark.slow
def test_a_trainers_workers_use_each_root_once_through_stops_and_kills(kifumill, run, tmp_path):
    book = write_book(tmp_path / "x.sfen", SFENS[:200])
    settings = options(f"selfplay.openings={book}", ONCE, SHORT, "learner.enabled=false")
    settings += options("rating.share=0")
    trainer = kifumill(
        "trainer", TINY, "--dir", run, "--bind", "tcp://127.0.0.1:*", *settings, *options(SLOW)
    )
    brief = kifumill("worker", TINY, "--connect", run, "--spool", "brief", "--positions", 50)
    assert brief.wait() == 0, brief.output
    assert 50 <= trainable(run) < 80 and f"{trainable(run)} trainable positions" in brief.output
    before, killed = status_of(run).games, kifumill("worker", TINY, "--connect", run)
    killed.until(lambda: status_of(run).games > before, "games")
    killed.stop(signal.SIGKILL)
    assert trainer.stop() == 0
    assert len(starts(run)) < 200
    rest = kifumill("run", TINY, "--dir", run, *settings, *options(QUICK))
    assert rest.wait() == 0, rest.output
    assert starts(run) == sorted(SFENS[:200])
    assert "no start position left" in rest.output and "trainable" in rest.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give --games N or --positions N"),
        (("--games", 1, "--part", "4/4"), "I counts from 0"),
        (options(ONCE), "needs start positions"),
    ],
)
def test_a_mistake_gets_one_line(kifumill, run, words, message):
    command = kifumill("generate", TINY, "--dir", run, *words)
    assert command.wait() == 2 and message in command.output and not run.exists()
