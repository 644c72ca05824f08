import functools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from generator.matches.referee import Played
from kifumill.arena.sprt import Sprt, SprtTally
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.notation import START_SFEN


def simulate(sprt, elo, black_edge, draw_rate, matches):
    """The share of seeded matches that accept `elo1` when A is really `elo` up, and mean pairs."""
    draws, score = random.Random(1), 1 / (1 + 10 ** (-elo / 400))
    ratio = functools.cache(lambda counts: sprt.llr(dict(counts)))

    def game(mean):
        luck = draws.random()
        return 0.5 if luck < draw_rate else float(luck < mean + draw_rate / 2)

    accepted = length = 0
    for _ in range(matches):
        pairs = Counter()
        while not (verdict := sprt.verdict(ratio(frozenset(pairs.items())))):
            pairs[(game(score + black_edge) + game(score - black_edge)) / 2] += 1
        accepted, length = accepted + (verdict == "elo1"), length + pairs.total()
    return accepted / matches, length / matches


@pytest.mark.slow
@pytest.mark.parametrize(("black_edge", "draw_rate"), [(0, 0), (0.25, 0.05)])
def test_errors_come_at_about_the_stated_rates(black_edge, draw_rate):
    sprt = Sprt(0, 100, alpha=0.05, beta=0.2)
    assert 0.02 <= simulate(sprt, 0, black_edge, draw_rate, 600)[0] <= 0.065
    assert 0.12 <= 1 - simulate(sprt, 100, black_edge, draw_rate, 600)[0] <= 0.23


def test_pairs_won_or_lost_whole_give_the_binomial_ratio():
    high = 1 / (1 + 10 ** (-50 / 400))
    expected = 30 * math.log(high / 0.5) + 20 * math.log((1 - high) / 0.5)
    assert Sprt(0, 50).llr({1.0: 30, 0.0: 20}) == pytest.approx(expected)
    assert Sprt(0, 50).llr({1.0: 7}) == pytest.approx(7 * math.log(high / 0.5))


def played(number, a_wins, moves=None):
    ours, theirs = ("white", "black") if number % 2 else ("black", "white")
    game = unsearched_game("0" * 32, START_SFEN, moves or [number + 1])
    return Played(number, ours, replace(game, has_result=True, winner=ours if a_wins else theirs))


def test_quick_wins_wait_for_the_long_losses_that_began_before_them():
    games = [played(number, a_wins=number // 2 % 3 == 2) for number in range(300)]
    tally = SprtTally(Sprt(0, 100))
    for each in sorted(games, key=lambda each: -each.score):
        assert tally.verdict != "elo1"
        tally.add(each)
    assert tally.verdict == "elo0"
    assert tally.pairs == Counter(each.score for each in games[: tally.games_reached : 2])


def test_repeated_and_discarded_pairs_are_passed_over():
    tally = SprtTally(Sprt(0, 100))
    for number in range(100):
        tally.add(played(number, True, moves=[1]))
    tally.add(played(100, True))
    tally.add(Played(101, "white", unsearched_game("0" * 32, START_SFEN, [])))
    assert (tally.verdict, tally.pairs, tally.games_reached) == (None, {1.0: 1}, 102)
