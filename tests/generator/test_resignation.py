from dataclasses import replace

import numpy as np

from generator.dealer import Dealer
from generator.resignation import THRESHOLDS, Resignation, resignations
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.game import unsearched_game
from kifumill_core.shogi.notation import START_SFEN


def played_out(values, winner, sfen=START_SFEN):
    game = unsearched_game("0" * 32, sfen, [0] * len(values))
    return replace(game, search_values=np.float32(values), winner=winner, played_out=True)


def fair_game(rng):
    """Black's true chance takes a fair random walk, so a value of v is wrong v of the time."""
    chances = [0.5]
    while 0 < chances[-1] < 1:
        chances.append(round(chances[-1] + rng.choice([-0.05, 0.05]), 2))
    values = [c if ply % 2 == 0 else 1 - c for ply, c in enumerate(np.repeat(chances, 2))]
    return played_out(values, "black" if chances[-1] else "white")


def test_the_first_side_below_the_threshold_resigns_and_a_draw_makes_it_wrong():
    values, at = [np.nan, 0.155, 0.055, 0.9], list(THRESHOLDS).index
    resigned, wrong = resignations(played_out(values, "white"))
    assert [(resigned[at(t)], wrong[at(t)]) for t in (0.05, 0.1, 0.2)] == [(0, 0), (1, 0), (1, 1)]
    assert resignations(played_out(values, None))[1][at(0.1)]
    assert resignations(played_out(values, "white", START_SFEN.replace(" b ", " w ")))[1][at(0.1)]


def test_the_tuned_threshold_keeps_false_resignations_under_the_limit():
    rng, tuner, counts = np.random.default_rng(0), Resignation(0.08), np.zeros(2)
    for _ in range(800):
        game = fair_game(rng)
        if tuner.threshold:
            counts += np.array(resignations(game))[:, list(THRESHOLDS).index(tuner.threshold)]
        tuner.learn(game)
    assert counts[0] > 700
    assert 0.02 < counts[1] / counts[0] < 0.08


def test_every_game_is_played_out_until_there_is_evidence_and_then_a_share():
    settings = SelfPlaySettings(false_resignations=0.05, played_out_share=0.25)
    dealer = Dealer(SearchSettings(), settings, "test", 0)
    assert all(dealer.deal().game.played_out for _ in range(20))
    for _ in range(40):
        dealer.note_finished(played_out([0.01], "white"))
    deals = [dealer.deal() for _ in range(400)]
    assert {(deal.game.played_out, deal.resign_below) for deal in deals} == {
        (True, 0),
        (False, 0.3),
    }
    assert 70 < sum(deal.game.played_out for deal in deals) < 130
