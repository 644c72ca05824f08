"""From games to what a network is trained on."""

import dataclasses
import re

import cshogi
import numpy as np
import pytest
from cshogi.dlshogi import make_move_label

from kifumill_core.replay.samples import concatenate, encode, game_samples, take
from kifumill_core.shogi.leaves import HISTORY_OFFSET
from kifumill_core.shogi.notation import move_from_usi
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import encoded, moves_only


def mirror_move(usi):
    return usi.translate(str.maketrans("123456789", "987654321"))


@pytest.mark.parametrize("mirrored", [False, True])
def test_targets_legal_moves_and_histories_have_cshogis_labels(mirrored):
    games = [random_game(3, 80), moves_only(random_game(4, 30)), random_game(5, 20)]
    samples = game_samples(games)
    batch = encode(samples, np.full(samples.rows, mirrored))
    histories = batch.features[:, HISTORY_OFFSET:].view(np.uint16).tolist()
    rows = iter(zip(batch.policy(), batch.legal(), histories, strict=True))
    view = mirror_move if mirrored else str
    for game in games:
        board, latest = cshogi.Board(), [0] * 16
        if mirrored:
            board.set_sfen("lnsgkgsnl/1b5r1/ppppppppp/9/9/9/PPPPPPPPP/1R5B1/LNSGKGSNL b - 1")
        for ply, played in enumerate(game.moves):
            labels = {
                cshogi.move_to_usi(m): make_move_label(m, board.turn) for m in board.legal_moves
            }
            expected = np.zeros(2187)
            for move, chance in (game.policy(ply) or {played: 1}).items():
                expected[labels[view(move)]] = chance
            policy, legal, history = next(rows)
            np.testing.assert_allclose(policy, expected, rtol=1e-5)
            assert set(np.flatnonzero(legal)) == set(labels.values())
            assert history == latest
            latest = [1 + labels[view(played)], *latest[:-1]]
            board.push_usi(view(played))


@pytest.mark.parametrize(
    ("winner", "has_result", "expected"),
    [
        ("black", True, [0, 1, 0]),
        ("white", True, [1, 0, 1]),
        (None, True, [0.5] * 3),
        (None, False, [np.nan] * 3),
    ],
)
def test_results_are_for_the_side_to_move(winner, has_result, expected):
    white_first = "lnsgkgsnl/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"
    game = random_game(0, 3, white_first)
    game = dataclasses.replace(game, ending="unknown", winner=winner, has_result=has_result)
    np.testing.assert_array_equal(game_samples([game]).results, expected)


@pytest.mark.parametrize(
    ("ending", "expected"), [("resign", [0.45, 0.3, 0.7]), ("unknown", [0.3, 0.6, 0.4])]
)
def test_a_horizon_averages_later_search_values_and_then_the_result(ending, expected):
    game = dataclasses.replace(
        random_game(0, 3),
        ending=ending,
        winner="black",
        search_values=np.float32([0.2, np.nan, 0.4]),
    )
    found = game_samples([game, moves_only(game)], value_horizon=1).search_values
    np.testing.assert_allclose(found, [*expected, *[np.nan] * 3], rtol=1e-6)


def test_plies_without_a_full_search_are_left_out():
    game = random_game(0, 9)
    part = dataclasses.replace(game, full_search=np.arange(9) >= 6)
    np.testing.assert_array_equal(encoded(part).policy(), encoded(game).policy()[6:])
    np.testing.assert_array_equal(encoded(part).features, encoded(game).features[6:])
    np.testing.assert_array_equal(encoded(part).search_values, game.search_values[6:])


def test_games_with_nothing_to_learn_give_no_samples():
    replayed = dataclasses.replace(random_game(0, 9), full_search=np.zeros(9, np.bool_))
    assert game_samples([replayed]).rows == game_samples([random_game(0, 0)]).rows == 0


@pytest.mark.parametrize("move", ["5e5d", "5a5b", "P*5e", "6i5i", "5i5h+"])
def test_a_move_that_would_leave_no_sound_board_is_refused_by_name(move):
    game = moves_only(random_game(0, 2))
    game.move_codes[0] = move_from_usi(move)
    with pytest.raises(KifumillError, match=f"move 1, {re.escape(move)}, is illegal"):
        game_samples([random_game(1, 5), game])


def test_samples_split_and_join_without_loss():
    samples = game_samples([random_game(0, 20)])
    parts = [take(samples, rows) for rows in np.split(np.arange(20), [7, 7])]
    np.testing.assert_equal(concatenate(parts), samples)
