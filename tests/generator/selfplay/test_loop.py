import threading
import time

import numpy as np
import pytest

from generator.evaluators.standin import StandIn
from generator.selfplay.loop import SelfPlay
from generator.selfplay.stats import PlayStats
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.formats.books.openings import parse_position
from kifumill_core.records.game import NO_MODEL, unsearched_game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.system.errors import KifumillError
from tests.games import assert_legal

DEFAULTS = {"max_plies": SelfPlaySettings().max_plies}


class Broken(StandIn):
    description = "broken"

    def __init__(self, column, value):
        self.column, self.value = column, value

    def evaluate(self, leaves, rows):
        StandIn().evaluate(leaves, rows)
        getattr(leaves, self.column)[rows - 1] = self.value


def start(evaluator=None, *, seed=1, selfplay=None, worker=None, **options):
    finished = []
    play = SelfPlay(
        SearchSettings(simulations=8),
        SelfPlaySettings(**{"max_plies": 60} | (selfplay or {})),
        WorkerSettings(**worker or {}),
        evaluator or StandIn(),
        0,
        name="test",
        seed=seed,
        on_game=finished.append,
        **options,
    )
    play.start()
    return play, finished


def games_of(**options):
    play, finished = start(**options)
    assert play.wait(300)
    return finished


def until(play, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert not play.wait(0.005) and time.monotonic() < deadline


def content(games):
    return [(game.id, game.moves, game.policy_weights.tolist(), game.ending) for game in games]


def resigned(games):
    return sum(game.ending == "resign" for game in games)


def given_plies(game):
    return int((game.models == NO_MODEL).sum())


def test_uniform_plies_open_games_with_any_legal_moves_which_are_not_trained_on():
    selfplay = {"uniform_plies": 3, "random_plies": 0, "max_plies": 6}
    games, again = (games_of(games=300, selfplay=selfplay) for _ in range(2))
    assert content(games) == content(again)
    assert {given_plies(game) for game in games} == {0, 1, 2, 3}
    assert len({game.moves[0] for game in games if given_plies(game)}) == 30  # all there are
    for game in games:
        check_game(game)
        assert game.start_sfen == START_SFEN
        assert game.full_search.tolist() == [ply >= given_plies(game) for ply in range(6)]


def test_uniform_plies_leave_a_move_to_play_and_a_users_openings_alone():
    selfplay = {"uniform_plies": 100, "random_plies": 0, "max_plies": 4}
    assert max(map(given_plies, games_of(games=10, selfplay=selfplay))) == 3
    own = games_of(games=10, selfplay=selfplay, openings=[parse_position("startpos moves 7g7f")])
    assert {(game.moves[0], given_plies(game)) for game in own} == {("7g7f", 1)}


@pytest.mark.slow
def test_with_one_thread_a_seed_fixes_the_games_and_another_shares_none():
    first, again = (games_of(games=250, selfplay=DEFAULTS) for _ in range(2))
    assert content(first) == content(again)
    assert resigned(first) > 10
    other = games_of(seed=2, games=250, selfplay={"max_plies": 12})
    assert len({game.id for game in first + other}) == 500
    assert len({tuple(game.moves[:12]) for game in first + other}) == 500


@pytest.mark.slow
def test_threads_and_batches_change_only_where_a_game_is_resigned():
    """A game's threshold comes from the games that had finished when it began."""
    few, many = (
        {game.id: game for game in games_of(games=150, selfplay=DEFAULTS, worker=worker)}
        for worker in ({"batch_size": 16}, {"threads": 3, "batch_size": 40, "games": 120})
    )
    assert few.keys() == many.keys()
    assert resigned(few.values()) > resigned(many.values())
    for pair in ((few[id], many[id]) for id in few):
        shorter, longer = sorted(pair, key=len)
        assert longer.moves[: len(shorter)] == shorter.moves
        assert shorter.ending == "resign" or content([shorter]) == content([longer])


@pytest.mark.slow
@pytest.mark.parametrize(
    "worker",
    [
        {"threads": 100},
        {"threads": 3, "batch_size": 7, "games": 50},
        {"batch_size": 500, "games": 3},
    ],
)
def test_threads_and_batches_change_no_game_before_resignation_begins(worker):
    before = threading.active_count()
    games = games_of(games=220, worker=worker, selfplay={"max_plies": 12})
    assert sorted(content(games)) == sorted(
        content(games_of(games=220, selfplay={"max_plies": 12}))
    )
    for game in games[:40]:
        assert_legal(game)
    time.sleep(0.1)
    assert threading.active_count() <= before + 1


@pytest.mark.slow
def test_a_hundred_threads_fill_their_batches_and_stop_with_every_game_accounted_for():
    play, finished = start(worker={"threads": 100, "batch_size": 64}, selfplay={"max_plies": 10})
    until(play, lambda: len(finished) > 20)
    play.stop()
    assert play.wait(0)
    assert play.stats().since(PlayStats()).batch_fill > 0.99
    unfinished = play.unfinished()
    assert len({game.id for game in unfinished + finished}) == 300 + len(finished)
    assert sum(map(len, unfinished + finished)) == play.stats().positions
    for game in finished + unfinished:
        check_game(game)


@pytest.mark.slow
def test_stopped_games_go_on_exactly_as_they_would_have():
    play, finished = start(selfplay=DEFAULTS)
    until(play, lambda: resigned(finished) > 20)
    play.stop()
    saved = play.unfinished()
    resumed = games_of(
        seed=9, resumed=saved, games=len(saved), selfplay=DEFAULTS, worker={"games": 4}
    )
    assert any(len(game) for game in saved) and resigned(resumed)
    assert sorted(content(finished + resumed)) == sorted(
        content(games_of(games=len(finished + saved), selfplay=DEFAULTS))
    )


def test_a_game_that_was_saved_before_its_first_move_is_played():
    saved = unsearched_game("7" * 32, START_SFEN, [])
    assert [game.id for game in games_of(resumed=[saved], games=1)] == [saved.id]


def test_a_saved_game_past_a_lowered_move_limit_ends_there():
    play, _ = start(selfplay={"max_plies": 300})
    until(play, lambda: play.stats().positions > 32 * 12)
    play.stop()
    saved = max(play.unfinished(), key=len)
    (game,) = games_of(resumed=[saved], games=1, selfplay={"max_plies": 5})
    assert (game.moves, game.ending) == (saved.moves, "move_limit")


@pytest.mark.slow
def test_a_model_is_swapped_in_mid_game_and_each_move_names_its_own():
    play, finished = start(selfplay={"max_plies": 320})
    until(play, lambda: play.stats().positions > 64)
    play.swap_model(StandIn(1), 7)
    until(play, lambda: any(set(game.models) == {7} for game in finished))
    play.stop()
    assert any(set(game.models) == {0, 7} for game in finished)
    assert all((np.diff(game.models) >= 0).all() for game in finished)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [("values", np.nan), ("values", 1.5), ("logits", np.inf)])
def test_a_bad_answer_never_reaches_a_game(fault):
    play, finished = start(games=40)
    play.swap_model(Broken(*fault), 1)
    assert play.wait(300)
    assert content(finished) == content(games_of(games=40))
    assert {model for game in finished for model in game.models} == {0}


def test_with_no_sound_model_play_waits_for_one():
    play, finished = start(Broken("logits", np.nan), games=4)
    until(play, lambda: "model 0 returns NaN" in play.stats().fault)
    assert play.stats().positions == 0
    play.swap_model(StandIn(), 1)
    assert play.wait(300)
    assert {model for game in finished for model in game.models} == {1}


def test_a_device_error_ends_play_and_keeps_the_games():
    class Failing(StandIn):
        def evaluate(self, leaves, rows):
            raise RuntimeError("the device fell off the bus")

    play, _ = start(Failing(), worker={"threads": 4})
    with pytest.raises(RuntimeError, match="fell off"):
        play.wait(300)
    assert len(play.unfinished()) == 128


@pytest.mark.slow
def test_a_pause_holds_play_and_a_paused_worker_can_stop():
    play, _ = start(worker={"threads": 3, "batch_size": 10, "games": 21})
    for _ in range(2):
        play.unpause()
        target = play.stats().positions + 50
        until(play, lambda target=target: play.stats().positions > target)
        play.pause()
        play.wait(0.5)
        held = play.stats().positions
        play.wait(0.1)
        assert play.stats().positions == held
    play.stop()
    assert play.wait(0)


def test_openings_and_random_plies_are_replayed_but_not_trained_on():
    openings = [parse_position(f"startpos moves {move} 3c3d") for move in ("7g7f", "2g2f")]
    games = games_of(games=30, openings=openings, selfplay={"random_plies": 3})
    assert {tuple(game.moves[:2]) for game in games} == {("7g7f", "3c3d"), ("2g2f", "3c3d")}
    assert all(game.models[:3].tolist() == [NO_MODEL, NO_MODEL, 0] for game in games)
    assert {int(np.isnan(game.search_values).sum()) for game in games} == {2, 3, 4, 5}
    assert not any(game.full_search[np.isnan(game.search_values)].any() for game in games)
    with pytest.raises(KifumillError, match=r"raise selfplay\.max_plies"):
        start(openings=openings, selfplay={"max_plies": 2})
