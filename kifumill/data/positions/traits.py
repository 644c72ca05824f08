"""What filters ask of a packed position that only its unpacked board can tell."""

import numpy as np

from kifumill_core.formats.teacher.huffman import BOX, Bytes, Codec, new_hands, unpack_board
from kifumill_core.formats.teacher.records import Moves
from kifumill_core.formats.teacher.screening import has_squares
from kifumill_core.jit import kernel, signed
from kifumill_core.shogi.board import NO_MOVE, new_board, oriented, target_of
from kifumill_core.shogi.board_state import new_board_state, set_state

IN_CHECK, CAPTURES, HANDICAP = 1, 2, 4
"""The side to move is in check; the move takes a piece; some pieces are out of play."""


def traits_of(codec: Codec, rows: Bytes, moves: Moves) -> Bytes:
    """(n,): the sum of each position's traits, or 0 for junk. `moves` are Apery codes."""
    _find_traits(codec, rows, moves, new_hands(), traits := np.zeros(len(rows), np.uint8))
    return traits


@kernel
def _find_traits(codec: Codec, rows: Bytes, moves: Moves, hands: Bytes, traits: Bytes) -> None:
    board, state = new_board(), new_board_state()
    for index in range(len(rows)):
        if not unpack_board(codec, rows[index], hands, board):
            continue
        move, boxed = signed(moves[index]), 0
        target = target_of(oriented(move, board.turn))
        captures = move != NO_MOVE and has_squares(move) and board.squares[target] != 0
        for kind in range(7):
            boxed += hands[BOX, kind]
        set_state(board, state)
        in_check = bool(state.checkers)
        traits[index] = IN_CHECK * in_check + CAPTURES * captures + HANDICAP * (boxed > 0)
