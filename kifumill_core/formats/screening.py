"""Checks teacher positions in bulk, as a file holds tens of millions.

The few that do not pass go one by one through the same checks as a game, which name the fault.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.huffman import HCP, Decoded, decode_positions, encode_positions
from kifumill_core.formats.pieces import WHITE_PIECE
from kifumill_core.jit import kernel
from kifumill_core.shogi.board import BOARD, oriented, turn_round
from kifumill_core.shogi.board_state import attackers, new_board_state, set_state, set_state_after
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.pieces import KNIGHT, LANCE, OWN, PAWN
from kifumill_core.shogi.sfen import parse_sfen


def screen(positions: Decoded, moves: NDArray[np.uint16]) -> NDArray[np.bool_]:
    """True where the position is possible, and its move is legal and does not end the game."""
    passed = np.array([bool(sfen) for sfen in positions.sfens], np.bool_)
    grid = positions.boards.reshape(-1, 9, 9)  # file, rank
    passed &= _well_placed(grid, 0) & _well_placed(grid[:, :, ::-1], WHITE_PIECE)
    boards = np.zeros(len(moves), BOARD)
    boards["squares"] = positions.boards
    boards["hand"], boards["enemy_hand"] = positions.hands[:, 0], positions.hands[:, 1]
    _play_all(boards, positions.turns, moves, passed)
    return passed


def _well_placed(grid: NDArray[np.uint8], side: int) -> NDArray[np.bool_]:
    """No two pawns on a file, and no piece that could never move. The side plays to rank 0."""
    doubled = (grid == side + PAWN).sum(axis=2) > 1
    stuck = np.isin(grid[:, :, 0], (side + PAWN, side + LANCE, side + KNIGHT))
    return np.logical_not((doubled | stuck | (grid[:, :, 1] == side + KNIGHT)).any(axis=1))


@kernel
def _play_all(boards: Boards, turns: Any, moves: Any, passed: Any) -> None:
    position, listed = new_board_state(), new_move_list()
    for index in range(len(boards)):
        if not passed[index]:
            continue
        board, turn, code = boards[index], turns[index], moves[index]
        if turn:
            turn_round(board, board)
        set_state(board, position)
        legal = False
        if not attackers(position, OWN, position.enemy_king):
            for entry in range(list_moves(position, listed)):
                legal |= oriented(listed[entry], turn) == code
        if legal:
            set_state_after(board, oriented(code, turn), position)
        passed[index] = legal and list_moves(position, listed) > 0


def compile_kernels() -> None:
    """Fill the kernel cache for export and import."""
    moves = np.array([move_from_usi("7g7f")], np.uint16)
    screen(decode_positions(HCP, encode_positions(HCP, parse_sfen(START_SFEN), moves)), moves)
