"""The compiled quiescence search, against its rules written out plainly over cshogi."""

from pathlib import Path

import cshogi
import numpy as np
import pytest

from kifumill_core.formats.teacher.screening import sfens_of
from kifumill_core.shogi.packing import read_board
from kifumill_core.shogi.quiescence import MATE_GAIN, MOST_NODES, STRICT_PLIES, find_leaves

SFENS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()
WORTH = [0, 90, 315, 405, 495, 855, 990, 540, 0, 540, 540, 540, 540, 945, 1395]
GOLD = [(0, 1), (1, 1), (-1, 1), (1, 0), (-1, 0), (0, -1)]
STRAIGHT, DIAGONAL = [(0, 1), (0, -1), (1, 0), (-1, 0)], [(1, 1), (-1, 1), (1, -1), (-1, -1)]
STEPS = {1: [(0, 1)], 3: [(1, 2), (-1, 2)], 4: [(0, 1), *DIAGONAL]}
STEPS |= dict.fromkeys([7, 9, 10, 11, 12], GOLD) | dict.fromkeys([8, 13, 14], STRAIGHT + DIAGONAL)
SLIDES = {2: [(0, 1)], 5: DIAGONAL, 13: DIAGONAL, 6: STRAIGHT, 14: STRAIGHT}
MELEE = "s6n1/1b+P6/r2s1pk1l/1p1ppPpPS/lgpPPGl1p/PPP3P1P/N3K3L/GS7/+n1B1Rg1N1 w P 1"
"""From random moves that take nothing. Its whole search has over 30,000 nodes."""


def at_stake(piece):
    return MATE_GAIN if piece % 16 == cshogi.KING else WORTH[piece % 16] + WORTH[piece % 8]


def attackers(pieces, target, colour):
    """Walks away from the target, against each way in which a piece can move."""
    ahead = 1 if colour == cshogi.WHITE else -1
    for way in [*STRAIGHT, *DIAGONAL, (1, 2), (-1, 2)]:
        for distance in range(1, 9):
            file, rank = target // 9 - way[0] * distance, target % 9 - ahead * way[1] * distance
            if not (0 <= file < 9 and 0 <= rank < 9):
                break
            if piece := pieces[9 * file + rank]:
                ways = SLIDES.get(piece % 16, []) + STEPS.get(piece % 16, []) * (distance == 1)
                if piece // 16 == colour and way in ways:
                    yield 9 * file + rank
                break


def exchange(pieces, origin, target, white_began):
    """What a capture wins, if the sides then take back with their cheapest pieces while it pays."""
    after = list(pieces)
    after[origin], after[target] = 0, pieces[origin]
    takers = sorted(attackers(after, target, 1 - pieces[origin] // 16), reverse=white_began)
    if not takers:
        return at_stake(pieces[target])
    taker = min(takers, key=lambda square: at_stake(after[square]))
    return at_stake(pieces[target]) - max(0, exchange(after, taker, target, white_began))


def material(board):
    """The lead of the side to move."""
    lead = sum(WORTH[piece % 16] * (1 if piece < 16 else -1) for piece in board.pieces)
    for kind, black, white in zip([1, 2, 3, 4, 7, 5, 6], *board.pieces_in_hand, strict=True):
        lead += WORTH[kind] * (black - white)
    return -lead if board.turn == cshogi.WHITE else lead


def tried_moves(board):
    moves = list(board.legal_moves)
    if board.is_check():
        return moves
    captures = [move for move in moves if cshogi.move_cap(move)]
    names, pieces = set(map(cshogi.move_to_usi, captures)), board.pieces
    return [
        move
        for move in sorted(captures, key=lambda move: -at_stake(cshogi.move_cap(move)))
        if cshogi.move_to_usi(move) + "+" not in names
        and exchange(pieces, cshogi.move_from(move), cshogi.move_to(move), bool(board.turn)) > 0
    ]


def without_a_move(board, ply, strict):
    return ply - 2 * MATE_GAIN if board.is_check() and ply <= strict else material(board)


def value(board, ply, strict, alpha=-4 * MATE_GAIN, beta=4 * MATE_GAIN):
    alpha = max(alpha, without_a_move(board, ply, strict))
    for move in tried_moves(board) if alpha < beta else []:
        board.push(move)
        alpha = max(alpha, -value(board, ply + 1, strict, -beta, -alpha))
        board.pop()
        if alpha >= beta:
            break
    return alpha


def best_lines(board, ply, strict, best):
    """The length and the last position of every line whose value is `best`."""
    if best == without_a_move(board, ply, strict):
        return {(ply, name(board.sfen()), board.is_check())}
    lines = set()
    for move in tried_moves(board):
        board.push(move)
        if value(board, ply + 1, strict, -best - 1, -best + 1) == -best:
            lines |= best_lines(board, ply + 1, strict, -best)
        board.pop()
    return lines


def slow_leaves(sfen, strict=STRICT_PLIES):
    """Each leaf that the rules allow, with its plies and its gain. Equal lines give several."""
    board = cshogi.Board(sfen)
    best, found = value(board, 0, strict), set()
    is_mate = abs(best) > MATE_GAIN
    gain = best - int(np.sign(best)) * MATE_GAIN if is_mate else best - material(board)
    for plies, leaf, in_check in best_lines(board, 0, strict, best):
        found |= slow_leaves(sfen, plies) if in_check and plies > strict else {(leaf, plies, gain)}
    return found


def name(sfen):
    return cshogi.Board(sfen).sfen().rpartition(" ")[0]


def search(sfens, most_nodes=MOST_NODES):
    boards = np.concatenate([read_board(sfen)[0] for sfen in sfens])
    found = find_leaves(boards, np.ones(len(boards), bool), most_nodes)
    leaves = map(name, sfens_of(found.boards, 1))
    return found, list(zip(leaves, found.plies.tolist(), found.gains.tolist(), strict=True))


@pytest.mark.slow
def test_each_leaf_is_one_that_the_slow_search_allows():
    found, leaves = search(SFENS)
    unusual = np.flatnonzero(found.ends_in_mate | (found.plies > 5))[:20]
    for index in [*range(200), *unusual]:
        assert leaves[index] in slow_leaves(SFENS[index]), SFENS[index]
    assert found.ends_in_mate[unusual].any() and (found.plies[:200] > 0).sum() > 50


def test_a_leaf_is_in_check_only_if_it_is_mated():
    found, leaves = search(SFENS)
    assert not found.is_cut.any()
    for (leaf, *_), is_mate in zip(leaves, found.ends_in_mate, strict=True):
        board = cshogi.Board(leaf + " 1")
        assert board.is_check() == board.is_game_over() == is_mate


@pytest.mark.parametrize(
    ("sfen", "moves", "gain"),
    [
        ("4k4/9/9/4p4/4P4/9/9/9/4K4 b - 1", "5e5d", 180),
        ("4k4/9/4g4/4p4/4P4/9/9/9/4K4 b - 1", "", 0),  # an even trade
        ("4k4/9/4g4/4p4/9/9/9/4R4/4K4 b - 1", "", 0),  # a guarded pawn
        ("k3l4/9/9/9/9/9/3p5/4G4/4K4 b - 1", "", 0),  # the gold is pinned
        ("k8/9/4s4/4P4/9/9/9/9/4K4 b - 1", "5d5c+", 990 + 450),
        ("4k4/4g4/4R4/9/9/9/9/4L4/K8 b - 1", "5c5b+", MATE_GAIN - 1),
    ],
)
def test_small_cases(sfen, moves, gain):
    board = cshogi.Board(sfen)
    for move in moves.split():
        board.push_usi(move)
    assert search([sfen])[1] == [(name(board.sfen()), len(moves.split()), gain)]


def test_a_search_that_reaches_its_limit_says_so_and_proves_no_false_mate():
    (whole, _), (cut, leaves) = search(SFENS), search(SFENS, most_nodes=6)
    assert 500 < cut.is_cut.sum() < 3000
    np.testing.assert_array_equal(cut.gains[~cut.is_cut], whole.gains[~cut.is_cut])
    assert whole.ends_in_mate[cut.ends_in_mate].all()
    stayed = np.flatnonzero(cut.is_cut & (cut.plies == 0))
    assert len(stayed) and all(leaves[index] == (name(SFENS[index]), 0, 0) for index in stayed)
    assert search([MELEE])[0].is_cut.all()
