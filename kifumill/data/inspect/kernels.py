"""What an inspection asks of the rules, for many sound boards at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.teacher.game_files import Offsets, u16_at
from kifumill_core.formats.teacher.huffman import Bytes
from kifumill_core.formats.text.pieces import FULL_SET
from kifumill_core.jit import kernel, signed
from kifumill_core.shogi.bitboard import count
from kifumill_core.shogi.board import board_key, oriented
from kifumill_core.shogi.board_state import new_board_state, set_state
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.packing import Boards

ILLEGAL_CANDIDATE = -1
_ALL_PIECES = sum(FULL_SET) + 2


class Traits(NamedTuple):
    """Of n boards. Each field is (n,)."""

    keys: NDArray[np.int64]
    """A hash of the pieces, the hands and the side to move."""
    in_check: NDArray[np.bool_]
    handicap: NDArray[np.bool_]
    """Whether any piece is neither on the board nor in a hand."""


def traits_of(boards: Boards) -> Traits:
    rows = len(boards)
    traits = Traits(np.empty(rows, np.int64), np.empty(rows, np.bool_), np.empty(rows, np.bool_))
    _find_traits(boards, traits)
    return traits


def policy_sizes(boards: Boards, data: Bytes, places: Offsets) -> NDArray[np.int64]:
    """(n,): how many moves have visits, or `ILLEGAL_CANDIDATE` if one is illegal or comes twice.

    `places` says where in the hcpe3 `data` each board's move lies.
    """
    sizes = np.empty(len(boards), np.int64)
    _count_candidates(boards, data, places, np.zeros(1 << 16, np.int32), sizes)
    return sizes


@kernel
def _find_traits(boards: Boards, traits: Traits) -> None:
    position = new_board_state()
    for index in range(len(boards)):
        board = boards[index]
        set_state(board, position)
        pieces = count(position.occupied)
        for kind in range(7):
            pieces += signed(board.hand[kind]) + signed(board.enemy_hand[kind])
        traits.keys[index] = board_key(board)
        traits.in_check[index] = bool(position.checkers)
        traits.handicap[index] = pieces < _ALL_PIECES


@kernel
def _count_candidates(
    boards: Boards, data: Bytes, places: Offsets, legal_on: Any, sizes: Any
) -> None:
    """`legal_on` holds, by move code, the number from 1 of the last board that allowed the move."""
    position, listed = new_board_state(), new_move_list()
    for index in range(len(boards)):
        set_state(boards[index], position)
        for entry in range(list_moves(position, listed)):
            legal_on[oriented(signed(listed[entry]), boards[index].turn)] = index + 1
        size, first = 0, places[index] + 6  # after the move, its score and its number of candidates
        for at in range(first, first + 4 * u16_at(data, first - 2), 4):
            if u16_at(data, at + 2):
                if legal_on[u16_at(data, at)] != index + 1:
                    size = ILLEGAL_CANDIDATE
                    break
                legal_on[u16_at(data, at)], size = 0, size + 1
        sizes[index] = size
