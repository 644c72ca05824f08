"""Material, counted in pawns. Only a head that helps training uses it: search never does."""

import numpy as np

from kifumill_core.jit import inline
from kifumill_core.shogi.board import Board, origin_of, target_of
from kifumill_core.shogi.notation import PROMOTES
from kifumill_core.shogi.pieces import BASE_KIND_MASK, ENEMY, KIND_MASK, LAST_SQUARE, PROMOTED

_WORTH = np.array([0, 1, 3, 4, 5, 8, 10, 6, 0, 7, 6, 6, 6, 10, 12, 0])
"""By kind, on the board or in the hand."""


@inline
def material_lead(board: Board) -> int:
    """That of the side to move."""
    lead = 0
    for piece in board.squares:
        lead += _WORTH[piece & KIND_MASK] if piece < ENEMY else -_WORTH[piece & KIND_MASK]
    for index in range(len(board.hand)):
        lead += _WORTH[index + 1] * (np.int64(board.hand[index]) - board.enemy_hand[index])
    return lead


@inline
def material_gain(board: Board, move: int) -> int:
    """What a move adds to its player's lead."""
    taken = board.squares[target_of(move)]
    gain = _WORTH[taken & KIND_MASK] + _WORTH[taken & BASE_KIND_MASK]
    if move & PROMOTES and origin_of(move) <= LAST_SQUARE:
        kind = board.squares[origin_of(move)] & BASE_KIND_MASK
        gain += _WORTH[kind + PROMOTED] - _WORTH[kind]
    return int(gain)
