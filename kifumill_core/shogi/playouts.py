"""Positions from seeded random games, for warming up, checking and timing a network."""

import numpy as np

from kifumill_core.jit import kernel
from kifumill_core.jit.hashing import mix
from kifumill_core.shogi.board import BOARD, Board, copy_board, new_board
from kifumill_core.shogi.board_state import new_board_state, set_state, set_state_after
from kifumill_core.shogi.encoding import PACKED_BYTES, encode_positions
from kifumill_core.shogi.leaves import Leaves, new_leaves
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.packing import Boards, read_board

_LONGEST_GAME = 160


@kernel
def _play_out(start: Boards, boards: Boards, seed: int) -> None:
    """Each board is the last position with a legal move of its own game of random length."""
    position, moves = new_board_state(), new_move_list()
    board: Board = new_board()
    for row in range(len(boards)):
        game = mix(seed, row)
        set_state(start[0], position)
        for ply in range(1 + game % _LONGEST_GAME):
            n = list_moves(position, moves)
            if n == 0:
                break
            copy_board(position.board, board)
            set_state_after(board, moves[mix(game, ply) % n], position)
        copy_board(board, boards[row])


def sample_leaves(rows: int, seed: int = 0) -> Leaves:
    """A batch of positions that have legal moves, without history. `seed` fixes them."""
    boards, leaves = np.zeros(rows, BOARD), new_leaves(rows)
    _play_out(read_board(START_SFEN)[0], boards, seed % 2**63)
    packed = boards.view(np.uint8).reshape(rows, PACKED_BYTES)
    encode_positions(packed, np.zeros(rows, np.bool_), leaves)
    return leaves
