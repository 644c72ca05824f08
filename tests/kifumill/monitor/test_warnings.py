import math

import pytest

from kifumill.arena.wilson import wilson_interval
from kifumill.monitor import alarms
from kifumill.monitor.overview import read_overview
from kifumill.monitor.recent import RecentPlay, summarise_play
from kifumill_core.records.game import NO_MODEL
from kifumill_core.run.reports.learner import LearnerReport, write_learner_report
from tests.games import random_game
from tests.watching import contact, decide, publish, rate, serve, sketch, store

HANDICAP = "lnsgkgsnl/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"


def kinds(run):
    return [alarm.kind for alarm in read_overview(run).warnings]


@pytest.mark.parametrize(
    ("ago", "state", "expected"),
    [(100, "playing", ["silent_worker"]), (1, "playing", []), (100, "stopped", [])],
)
def test_a_worker_is_silent_unless_it_was_just_heard_or_said_goodbye(run, ago, state, expected):
    serve(run, contact("a", ago, state=state), contact("b"))
    assert kinds(run) == expected


def test_a_worker_that_fell_back_to_a_higher_precision_is_named_with_the_cause(run):
    serve(run, contact("a"), contact("b", generation=4, fallback="runs in tf32, not fp16: why"))
    assert [(alarm.kind, alarm.message) for alarm in read_overview(run).warnings] == [
        ("precision", "play is slower on b, where model 4 runs in tf32, not fp16: why")
    ]


@pytest.mark.parametrize(
    ("played", "ages", "expected"),
    [
        (0, {0: 9000, 1: 600}, ["stale_models"]),
        (0, {0: 9000, 1: 600, 2: 1}, ["stale_models"]),
        (3, {0: 9000, 7: 600, 8: 1}, ["stale_models"]),  # those between are deleted
        (0, {0: 9000, 1: 20}, []),
        (1, {0: 9000, 1: 600}, []),
    ],
)
def test_a_model_is_stale_once_a_newer_has_long_been_out(run, played, ages, expected):
    for generation, ago in ages.items():
        publish(run, generation, ago)
    serve(run, contact("a", generation=played))
    assert kinds(run) == expected


@pytest.mark.parametrize(
    ("ago", "gap", "playing", "expected"),
    [
        (900, 10, True, ["stale_models"]),
        (10, 10, True, []),
        (900_000, 50, True, []),  # resumed after days
        (900, 10, False, []),
    ],
)
def test_a_model_is_overdue_when_games_come_and_it_does_not(run, ago, gap, playing, expected):
    store(run, [random_game(seed, 20) for seed in range(10)])
    publish(run, 1, ago + 100, positions=gap)
    publish(run, 2, ago, positions=2 * gap)
    serve(run, *[contact("a", generation=2)] * playing)
    assert kinds(run) == expected


@pytest.mark.parametrize(
    ("samples", "wanted", "state", "expected"),
    [
        (0.35, 4, "training", ["learner_behind"]),
        (1.0, 4, "training", []),
        (0.25, 0.25, "training", []),
        (0, 0, "loading", []),
        (0.35, 4, "stopped", []),
    ],
)
def test_a_learner_is_behind_when_it_wastes_most_positions(run, samples, wanted, state, expected):
    report = LearnerReport(state=state, samples_per_position=samples, wanted_per_position=wanted)
    write_learner_report(run, report)
    assert kinds(run) == expected


@pytest.mark.parametrize(
    ("grown_at", "expected"), [(150, []), (100, ["stale_models", "learner_behind"])]
)
def test_a_grown_network_has_one_doubling_to_take_over(run, grown_at, expected):
    store(run, [random_game(seed, 20) for seed in range(10)])
    publish(run, 1, 1000, positions=10)
    publish(run, 2, 900, positions=20)
    serve(run, contact("a", generation=2))
    report = LearnerReport(state="training", samples_per_position=0.3, wanted_per_position=4)
    write_learner_report(run, report)
    decide(run, "grow", grown_at)
    assert kinds(run) == expected


@pytest.mark.parametrize(
    ("action", "gain", "lineage", "expected"),
    [
        ("warn", 20, "", ["plateau"]),
        ("warn", 80, "", []),
        ("warn", 20, "an earlier network's", []),
        ("cut_rate", 20, "", []),
    ],
)
def test_a_plateau_is_a_warning_once_no_action_is_left(run, action, gain, lineage, expected):
    publish(run, 1)
    rate(run, 0, 100, gain=gain)
    decide(run, action, lineage=lineage)
    assert kinds(run) == expected


@pytest.mark.parametrize(("copies", "expected"), [(8, ["repeated_games"]), (2, [])])
def test_stored_games_that_repeat_are_noticed(run, copies, expected):
    store(run, [random_game(seed, 8 + seed % 2) for seed in [*range(20), *[99] * copies]])
    assert kinds(run) == expected


def test_a_few_repeats_among_many_games_are_let_be():
    assert not any(alarms.repeated_games(RecentPlay(games=1000, repeats=30)))


def won(black, white, **fields):
    winners = ["black"] * black + ["white"] * white
    return [sketch(number, winner, **fields) for number, winner in enumerate(winners)]


@pytest.mark.parametrize(
    ("games", "fires"),
    [
        (won(160, 40), True),
        (won(40, 160), True),
        (won(9, 1), False),
        (won(570, 430), False),
        ([], False),
        (won(200, 0, start=HANDICAP), False),
        (won(200, 0, model=NO_MODEL), False),
        (won(1, 0) * 200, False),
        ([sketch(number, None) for number in range(200)], False),
    ],
)
def test_only_many_distinct_even_games_of_self_play_can_be_lopsided(games, fires):
    assert any(alarms.lopsided(summarise_play(games))) == fires


def test_stored_games_that_one_side_wins_are_noticed(run):
    games = [random_game(seed, 6) for seed in range(80)]
    store(run, [game for game in games if game.winner == "white"])
    assert kinds(run) == ["lopsided"]


@pytest.mark.parametrize("games", [10, 30, 100, 1000])
def test_a_share_of_60_percent_is_seldom_called_lopsided(games):
    chance = sum(
        math.comb(games, wins) * 0.6**wins * 0.4 ** (games - wins)
        for wins in range(games + 1)
        if any(alarms.lopsided(RecentPlay(decided=games, black_wins=wins)))
    )
    assert chance < 0.001


def test_wilson_interval_has_its_known_value():
    assert wilson_interval(81, 263, 1.96) == pytest.approx((0.2553, 0.3662), abs=1e-4)
