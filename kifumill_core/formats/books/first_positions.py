"""Where the lines begin in a book that lacks the usual start."""

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import kernel
from kifumill_core.shogi.board import NO_MOVE, board_key, oriented, play
from kifumill_core.shogi.moves import MoveList
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.position import Position

Numbers = NDArray[np.integer]


def first_positions(
    plies: Numbers, usable: NDArray[np.bool_], parents: Numbers, children: Numbers
) -> NDArray[np.int64]:
    """The usable positions that no move leads to, or else those with the lowest move number.

    A move back to a lower move number does not count, since a line may return to its own start.

    plies: (n,) move numbers, with 0 where the book gives none.
    usable: (n,), of which at least one is True.
    parents, children: (m,) the positions before and after each move that stays in the book.
    """
    goes_back = (plies[children] > 0) & (plies[children] < plies[parents])
    is_first = usable.copy()
    is_first[children[~goes_back]] = False
    if not is_first.any():  # every position is on a cycle, or follows one
        is_first = usable & (plies == plies[usable].min())
    return np.flatnonzero(is_first)


def keys_along(position: Position, codes: list[int]) -> list[int]:
    """The position's key, and the key after each of these legal moves.

    Swapping a position's colours changes only the lowest bit of its key.
    """
    keys = np.empty(1 + len(codes), np.int64)
    _fill_keys(position.boards.repeat(len(keys)), np.array([NO_MOVE, *codes], np.uint16), keys)
    return list(keys.tolist())


@kernel
def _fill_keys(boards: Boards, codes: MoveList, keys: NDArray[np.int64]) -> None:
    for row in range(len(boards)):
        board = boards[row]
        if codes[row] != NO_MOVE:
            play(board, oriented(codes[row], board.turn), board)
        turn, board.turn = np.int64(board.turn), 0
        keys[row] = np.int64(board_key(board)) << 1 | turn


def compile_kernels() -> None:
    keys_along(Position(), [])
