"""From SFEN to the kernels' boards and back. Every board that reaches a kernel starts here."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import kernel
from kifumill_core.shogi.board import BOARD, turn_round
from kifumill_core.shogi.board_state import attackers, new_board_state, set_state
from kifumill_core.shogi.pieces import BLACK, OWN, WHITE
from kifumill_core.shogi.sfen import Setup, invalid_sfen, parse_sfen

Boards = NDArray[Any]
"""An array of BOARD records."""


@kernel
def _turn(boards: Boards) -> None:
    turn_round(boards[0], boards[0])


@kernel
def _king_can_be_taken(boards: Boards) -> bool:
    position = new_board_state()
    set_state(boards[0], position)
    return bool(attackers(position, OWN, position.enemy_king))


def _boards(data: bytes) -> Boards:
    return np.frombuffer(bytearray(data), BOARD)


@functools.lru_cache(maxsize=4096)
def _read(sfen: str) -> tuple[bytes, int]:
    setup = parse_sfen(sfen)
    boards = _boards(setup.board.tobytes() + setup.hands.tobytes() + bytes([BLACK]))
    if setup.turn == WHITE:
        _turn(boards)
    if _king_can_be_taken(boards):
        raise invalid_sfen(sfen, "the side that is not to move is in check")
    return boards.tobytes(), setup.move_number


def read_board(sfen: str) -> tuple[Boards, int]:
    """An array of one fully checked board, and its move number."""
    data, move_number = _read(sfen)
    return _boards(data), move_number


def unpack_setup(packed: bytes, move_number: int) -> Setup:
    """One board's bytes, in real coordinates."""
    boards, turn = _boards(packed), packed[-1]
    if turn == WHITE:
        _turn(boards)
    flat = boards.view(np.uint8)
    return Setup(flat[:81], flat[81:95].reshape(2, 7), turn, move_number)
