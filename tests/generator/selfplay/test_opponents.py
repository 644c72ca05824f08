import struct
import threading
import time
from contextlib import ExitStack, closing
from io import BytesIO

import numpy as np
import pytest

from generator.evaluators.standin import StandIn
from generator.matches import opponent_pool
from generator.matches.opponent_choice import own_opponents
from generator.matches.opponent_pool import OpponentPool
from generator.selfplay.loop import SelfPlay
from generator.selfplay.resignation import Resignation
from generator.selfplay.roots import Root
from kifumill.monitor.recent import summarise_play
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.formats.books.openings import parse_position
from kifumill_core.formats.scores import to_scores
from kifumill_core.formats.teacher.hcpe3 import write_hcpe3
from kifumill_core.formats.text.transcript import player_names
from kifumill_core.records.engine_side import engine_side
from kifumill_core.records.game_batch import decode_game_batch, encode_game_batch
from kifumill_core.records.root_marks import RootMark, root_number
from kifumill_core.replay.samples import game_samples
from kifumill_core.shogi.sfen import parse_sfen
from tests.games import assert_legal
from tests.kifumill.data.examples import read_hcpe3
from tests.usi_engine import opponent

WHITE_TO_MOVE = "lnsgkgsnl/1r5b1/ppppppppp/9/9/2P6/PP1PPPPPP/1B5R1/LNSGKGSNL w - 1"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts self-play against the test engine, and gives it with the list of its games."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(*fault, share=1.0, selfplay=None, worker=None, **options):
            values = {"max_plies": 24, "opponent": opponent(*fault), "opponent_share": share}
            settings, finished = SelfPlaySettings(**values | (selfplay or {})), []
            machine = WorkerSettings(**{"batch_size": 4, "cache_mb": 0} | (worker or {}))
            pool = stack.enter_context(closing(OpponentPool(own_opponents(settings), machine)))
            pool.require_started(threading.Event())
            sections = SearchSettings(simulations=4), settings, machine
            options |= {"name": "test", "seed": 1, "on_game": finished.append, "opponents": pool}
            play = SelfPlay(*sections, StandIn(), 7, **options)
            stack.callback(play.stop)
            play.start()
            return play, finished

        yield start


def finish(play, games):
    assert play.wait(120)
    return games


def until(play, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert not play.wait(0.005) and time.monotonic() < deadline


def engines_plies(game):
    side, plies = engine_side(game), np.arange(len(game))
    whites = (plies + (" w " in game.start_sfen)) % 2 == 1
    return (plies >= side.from_ply) & (whites == (side.colour == "white"))


def content(game):
    return game.moves, game.policy_codes.tolist(), game.policy_weights.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("opening", ["startpos", f"sfen {WHITE_TO_MOVE} moves 3c3d 2g2f"])
def test_our_moves_carry_targets_and_the_engines_its_scores(start, opening):
    root = parse_position(opening)
    games = finish(*start(games=12, openings=[root]))
    assert {engine_side(game).colour for game in games} == {"black", "white"}
    for game in decode_game_batch(encode_game_batch(games)):
        assert_legal(game)
        theirs = engines_plies(game)
        ours = ~theirs & (np.arange(len(game)) >= engine_side(game).from_ply)
        assert (game.full_search == ours).all()
        assert ((np.diff(game.policy_offsets) > 0) == ours).all()
        assert (game.models[ours] == 7).all() and (game.models[theirs] == -1).all()
        assert (to_scores(game.search_values[theirs]) == 100 + np.flatnonzero(theirs)).all()
        assert game_samples([game], value_horizon=16).rows == ours.sum()


@pytest.mark.parametrize(("colour", "byte"), [("black", 1), ("white", 2)])
def test_hcpe3_says_which_side_the_engine_had_and_reads_it_back(start, colour, byte):
    (game,) = finish(*start(games=1, selfplay={"opponent_side": colour, "random_plies": 0}))
    data = write_hcpe3(game, parse_sfen(game.start_sfen))
    assert data[35] == byte
    assert (struct.unpack_from("<hH", data, 38) == (100, 0)) == (colour == "black")
    (found,) = read_hcpe3(BytesIO(data))
    assert write_hcpe3(found.game(), parse_sfen(game.start_sfen)) == data
    assert player_names(found.game()).index("USI engine") == byte - 1


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_share_meets_the_engine_and_the_rest_are_played_as_without_it(start, threads):
    never_resign = {"false_resignations": 0}
    alone = finish(*start(share=0, games=60, selfplay=never_resign))
    worker = {"threads": threads, "opponent_processes": 2}
    play, games = start(share=0.3, games=60, selfplay=never_resign, worker=worker)
    mixed = {game.id: content(game) for game in finish(play, games) if not engine_side(game)}
    assert len({game.id for game in games}) == 60
    assert 10 <= play.stats().opponents.finished == 60 - len(mixed) <= 26
    assert mixed == {game.id: content(game) for game in alone if game.id in mixed}
    recent = summarise_play(games)
    assert (recent.games, recent.engine_games) == (len(mixed), 60 - len(mixed))


def test_batches_stay_full_while_an_engine_thinks_for_ever(start):
    play, games = start("hang", 0, share=0.5, worker={"opponent_games": 5})
    until(play, lambda: len(games) >= 60)
    play.stop()
    stats = play.stats()
    assert stats.evaluations == stats.batch_rows
    assert stats.opponents.missed > 10
    assert sum(bool(engine_side(game)) for game in play.unfinished()) == 5


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "hang", "5e5e", "win"])
def test_a_failure_costs_one_game_and_is_counted(start, fault, caplog):
    limit = 1.5 if fault == "hang" else 60
    play, games = start(fault, 9, games=6, worker={"opponent_move_seconds": limit})
    assert len(finish(play, games)) == 6
    assert all(game.has_result and engine_side(game) for game in games)
    assert play.stats().opponents[:4] == (6, 1, 0, "")
    assert play.unfinished() == []
    assert caplog.text.count("a game is discarded") == 1


def test_an_engine_that_resigns_loses(start):
    games = finish(*start("resign", 0, games=4))
    assert all(game.ending == "resign" for game in games)
    assert summarise_play(games).engine_points == summarise_play(games).engine_games > 0


@pytest.mark.slow
def test_an_engine_that_keeps_failing_leaves_its_games_to_self_play_and_is_tried_again(
    start, monkeypatch
):
    monkeypatch.setattr(opponent_pool, "REST_SECONDS", 0.5)
    play, games = start("5e5e", 0)
    until(play, lambda: len(games) >= 8)
    totals = play.stats().opponents
    assert "keeps failing" in totals.fault and totals.discarded >= 10
    assert not any(map(engine_side, games))
    until(play, lambda: play.stats().opponents.discarded > totals.discarded + 8)


def test_a_root_that_is_used_once_is_not_lost_with_its_game(start):
    class Roots:
        def take(self, chance):
            opening = parse_position("startpos moves 7g7f")
            return Root(opening, RootMark("book", left.pop())) if left else None

    left = list(range(5))
    games = finish(*start("crash", 9, openings=Roots()))
    assert sorted(root_number(game, "book") for game in games) == list(range(5))
    assert sum(engine_side(game) is None for game in games) == 1
    assert all(game.moves[0] == "7g7f" for game in games)


def test_nobody_resigns_against_an_engine_and_the_tuner_ignores_those_games(start):
    class Eager(Resignation):
        def _tune(self):
            self.threshold = 0.9

        def learn(self, game):
            learned.append(game)

    learned = []
    games = finish(*start(share=0.5, games=40, resignation=Eager(0.04)))
    resigned = [game for game in games if game.ending == "resign"]
    assert resigned and learned and any(map(engine_side, games))
    assert not any(map(engine_side, resigned + learned))


@pytest.mark.slow
def test_saved_games_go_on_against_their_engine_or_are_counted_if_it_is_gone(start):
    settings = {"max_plies": 40, "limit_from_root": True}
    whole = {game.id: game.moves for game in finish(*start(games=8, selfplay=settings))}
    play, early = start(games=8, selfplay=settings)
    until(play, lambda: play.stats().opponents.moves > 20)
    play.stop()
    saved = decode_game_batch(encode_game_batch(play.unfinished()))
    late = finish(*start(games=len(saved), resumed=saved, selfplay=settings))
    assert {game.id: game.moves for game in early + late} == whole
    play, games = start(games=2, resumed=saved, selfplay={"opponent": ""})
    assert not any(map(engine_side, finish(play, games)))
    assert play.stats().opponents.discarded == len(saved)


@pytest.mark.slow
def test_a_snapshot_in_mid_play_misses_no_game(start):
    play, games = start(share=0.5, games=60)
    seen = set()
    while not play.wait(0.001):
        now = {game.id for game in play.unfinished()} | {game.id for game in list(games)}
        assert seen <= now
        seen = now


def test_a_stop_does_not_wait_for_a_thinking_engine(start):
    play, _ = start("hang", 0, selfplay={"opponent_side": "black", "random_plies": 0})
    play.stop()
    assert play.wait(0)
    assert len(play.unfinished()) == 8


def test_a_long_mate_is_played_out_against_an_engine_and_beside_one(start):
    root = parse_position("sfen 8k/9/6G2/9/6R2/9/9/9/K8 b - 1")
    selfplay = {"opponent_side": "white", "random_plies": 0}
    games = finish(*start(share=0.5, games=30, openings=[root], selfplay=selfplay))
    assert {bool(engine_side(game)) for game in games} == {True, False}
    for game in games:
        assert (game.ending, game.winner) == ("mate", "black")
        assert (game.search_values[::2] == 1).all()
