import random

import cshogi
import numpy as np
import pytest
from cshogi.dlshogi import make_input_features, make_move_label, use_nyugyoku_features

from kifumill import Position
from kifumill_core.records.legality import pack_game
from kifumill_core.shogi.encoding import MIRRORED_LABELS, encode_positions, unpack_planes
from kifumill_core.shogi.leaves import new_leaves
from kifumill_core.shogi.notation import START_SFEN
from tests.games import random_game

STARTS = [
    START_SFEN,
    "lnsgkgsnl/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1",
    "l6nl/5+P1gk/2np1S3/p1p4Pp/3P2Sp1/1PPb2P1P/P5GS1/R8/LN4bKL w RGgsn5p 1",
    "RBG2SS2/4K4/PP+P+P5/9/9/9/5+p+ppp/4k4/2ss2gbr b G2N2L5Pg2n2l5p 1",
]


def planes(board, hand_planes):
    inputs = np.zeros((62, 9, 9), np.float32), np.zeros((hand_planes, 9, 9), np.float32)
    use_nyugyoku_features(hand_planes == 119)
    make_input_features(board, *inputs)
    use_nyugyoku_features(False)
    return inputs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_games_agree_on_moves_sfen_and_planes(seed):
    rng = random.Random(seed)
    position, board = Position(STARTS[seed % 4], 200), cshogi.Board(STARTS[seed % 4])
    while position.outcome() is None:
        assert position.sfen() == board.sfen()
        assert sorted(position.legal_codes()) == sorted(map(cshogi.move16, board.legal_moves))
        assert position.in_check() == board.is_check()
        assert position.can_declare() == board.is_nyugyoku()
        for hand_planes in (57, 119):
            ours = position.features(entering_king=hand_planes == 119)
            assert all(map(np.array_equal, ours, planes(board, hand_planes))), board.sfen()
        move = rng.choice(position.legal_moves())
        position.push(move)
        board.push_usi(move)
    assert (position.outcome().ending == "mate") == board.is_game_over()


@pytest.mark.parametrize("seed", range(8))
def test_labels_agree_and_mirror_with_the_planes(seed):
    game = random_game(seed, 200, STARTS[seed % 4])
    packed, plies = pack_game(game), len(game)
    plain, mirrored = new_leaves(plies), new_leaves(plies)
    encode_positions(packed.positions, np.zeros(plies, bool), plain)
    encode_positions(packed.positions, np.ones(plies, bool), mirrored)
    board = cshogi.Board(game.start_sfen)
    for ply, move in enumerate(game.moves):
        labels = {cshogi.move_to_usi(m): make_move_label(m, board.turn) for m in board.legal_moves}
        span = slice(*plain.offsets[ply : ply + 2])
        assert sorted(plain.labels[span]) == sorted(labels.values())
        assert sorted(mirrored.labels[span]) == sorted(MIRRORED_LABELS[plain.labels[span]])
        assert (packed.move_labels[ply], packed.turns[ply]) == (labels[move], board.turn)
        targets = packed.policy_labels[slice(*game.policy_offsets[ply : ply + 2])]
        assert targets.tolist() == [labels[target] for target in game.policy(ply)]
        board.push_usi(move)

    boards, hands = (np.empty((2, plies, n, 9, 9), np.float32) for n in (62, 57))
    unpack_planes(plain.features, boards[0], hands[0])
    unpack_planes(mirrored.features, boards[1], hands[1])
    assert np.array_equal(boards[1], boards[0][:, :, ::-1])
    assert np.array_equal(hands[1], hands[0])
