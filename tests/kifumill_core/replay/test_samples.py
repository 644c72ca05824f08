"""From games to what a network is trained on."""

import dataclasses
import re

import cshogi
import numpy as np
import pytest
from cshogi.dlshogi import make_move_label

from kifumill_core.network.encoded import NO_LEAD, Choices
from kifumill_core.records.game import unsearched_game
from kifumill_core.records.game_batch import decode_game_columns, encode_game_batch
from kifumill_core.replay.samples import (
    as_samples,
    concatenate,
    cut,
    encode,
    game_samples,
    id_fractions,
    take,
    unroll_batches,
)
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
    np.testing.assert_equal([cut(samples, *ends) for ends in ((0, 7), (7, 7), (7, 20))], parts)


def test_stored_columns_give_what_their_games_do():
    games = [random_game(seed, 1 + 9 * (seed % 3)) for seed in range(12)]
    games[4] = moves_only(games[4])
    batches = [decode_game_columns(encode_game_batch(some)) for some in (games[:5], games[5:])]
    wanted = np.arange(12) % 5 != 0
    found = as_samples(unroll_batches(batches, wanted, 4))
    np.testing.assert_equal(found, game_samples([games[n] for n in np.flatnonzero(wanted)], 4))
    assert batches[1].ids() == [game.id for game in games[5:]]


def test_the_fraction_of_an_id_never_changes():
    assert id_fractions(["0" * 32], "held out").tolist() == [2_591_919_584 / 2**32]


WORTH = {"P": 1, "L": 3, "N": 4, "S": 5, "G": 6, "B": 8, "R": 10, "K": 0}
WORTH |= {"+P": 7, "+L": 6, "+N": 6, "+S": 6, "+B": 10, "+R": 12}


def blacks_lead(board):
    squares, _, hands, _ = board.sfen().split()
    pieces = [("", each) for each in re.findall(r"\+?[a-zA-Z]", squares)]
    pieces += re.findall(r"(\d*)([a-zA-Z])", hands)
    return sum(int(n or 1) * WORTH[p.upper()] * (1 if p.isupper() else -1) for n, p in pieces)


def test_material_leads_are_those_counted_on_later_boards():
    games, expected = [random_game(seed, plies) for seed, plies in ((0, 200), (1, 5), (2, 150))], []
    games[0].full_search[::3] = False
    for game in games:
        board, leads = cshogi.Board(), [0]
        for move in game.moves:
            board.push_usi(move)
            leads.append(blacks_lead(board))
        for ply in np.flatnonzero(game.full_search).tolist():
            later = [leads[ply + ahead :][:1] for ahead in (0, 2, 8)]
            expected.append([(-1) ** ply * each[0] if each else NO_LEAD for each in later])
    assert game_samples(games).leads.tolist() == expected
    assert len({lead for lead, *_ in expected}) > 20


def test_a_lead_starts_from_the_games_own_position_and_stays_within_a_byte():
    moves = [move_from_usi(move) for move in ("5i5h", "5a5b")]
    for hand, lead in (("Rb2p", 0), ("G3p", 3), ("2R2B4G4S4N4L18P", 126)):
        game = unsearched_game("0" * 32, f"4k4/9/9/9/9/9/9/9/4K4 b {hand} 1", moves)
        game.full_search[:] = True
        assert game_samples([game]).leads.tolist()[0] == [lead, lead, NO_LEAD]
    game = unsearched_game("0" * 32, "4k4/9/9/9/9/9/9/+P8/4K4 b 2R2B4G4S4N4L17P 1", moves)
    game.full_search[:] = True
    assert game_samples([game]).leads[:, 0].tolist() == [127, -127]


def test_the_material_targets_are_later_leads_and_their_changes():
    leads = np.int8([[0, 12, -12], [-120, 120, NO_LEAD]])
    targets = encoded(random_game(0, 2))._replace(leads=leads).material_targets()
    logits = np.array([[1, -1, 3, -2], [10, np.nan, 60, np.nan]])
    np.testing.assert_allclose(targets, 1 / (1 + np.exp(-logits)), rtol=1e-6)
    assert np.isnan(encoded(random_game(0, 1)).material_targets()).all()


def test_a_softened_target_keeps_each_rows_order_and_sum():
    indices, weights = np.array([0, 2, 3, 7]), np.float32([16 / 17, 1 / 17, 0, 1])
    soft = Choices((3, 3), np.arange(9), indices, weights).softened(4).probabilities()
    np.testing.assert_allclose(soft, [[2 / 3, 0, 1 / 3], [0, 0, 0], [0, 1, 0]], rtol=1e-6)
