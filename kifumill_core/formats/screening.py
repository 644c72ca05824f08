"""Checks the records of hcpe and PSV by the rules, in bulk, as a file holds tens of millions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.huffman import HCP, Decoded, decode_positions, encode_positions
from kifumill_core.jit import kernel, routine
from kifumill_core.shogi.board import BOARD, NO_MOVE, board_key, oriented, turn_round
from kifumill_core.shogi.board_state import (
    BoardState,
    attackers,
    new_board_state,
    set_state,
    set_state_after,
)
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.pieces import ENEMY, KIND_MASK, KNIGHT, OWN, PAWN
from kifumill_core.shogi.sfen import parse_sfen

UNREADABLE, ILLEGAL, PLAYS_ON, MATES, HAS_NO_MOVE = range(5)
"""Verdicts. `ILLEGAL` is an impossible position, one whose game is over, or an illegal move."""


class Verdicts(NamedTuple):
    """What the rules say of n records."""

    verdicts: NDArray[np.uint8]
    follows: NDArray[np.bool_]
    """(n,): whether the move of the record before leads to this record's position."""


def judge(positions: Decoded, moves: NDArray[np.uint16]) -> Verdicts:
    """`moves` is (n,): Apery codes in real coordinates, or 0 for a record without a move."""
    verdicts = np.fromiter(map(bool, positions.sfens), np.uint8, len(moves))
    boards, follows = np.zeros(len(moves), BOARD), np.zeros(len(moves), np.bool_)
    boards["squares"] = positions.boards
    boards["hand"], boards["enemy_hand"] = positions.hands[:, 0], positions.hands[:, 1]
    _play_all(boards, positions.turns, np.array(moves, np.uint16), verdicts, follows)
    return Verdicts(verdicts, follows)


def screen(positions: Decoded, moves: NDArray[np.uint16]) -> NDArray[np.bool_]:
    """(n,): True where the position is possible, and its move is legal and does not mate."""
    return judge(positions, moves).verdicts == PLAYS_ON


@routine
def _is_possible(position: BoardState) -> bool:
    """No two pawns on a file, no piece that could never move, and no king that can be taken."""
    pawn_files = 0
    for square in position.pawns | position.lances | position.knights:
        piece = position.board.squares[square]
        kind, enemy = piece & KIND_MASK, piece >= ENEMY
        ranks_ahead = 8 - square % 9 if enemy else square % 9
        if ranks_ahead < (2 if kind == KNIGHT else 1):
            return False
        if kind == PAWN:
            file = 1 << (square // 9 + 9 * enemy)
            if pawn_files & file:
                return False
            pawn_files |= file
    return not attackers(position, OWN, position.enemy_king)


@kernel
def _play_all(boards: Boards, turns: Any, moves: Any, verdicts: Any, follows: Any) -> None:
    """Each verdict comes in as `UNREADABLE` or `ILLEGAL`, and the latter may be raised."""
    position, listed = new_board_state(), new_move_list()
    key_after = 0
    for index in range(len(boards)):
        expected, key_after = key_after, 0
        if verdicts[index] == UNREADABLE:
            continue
        board, turn, code = boards[index], turns[index], moves[index]
        if turn:
            turn_round(board, board)
        follows[index] = board_key(board) == expected
        set_state(board, position)
        count = list_moves(position, listed) if _is_possible(position) else 0
        legal = False
        for entry in range(count):
            legal |= oriented(listed[entry], turn) == code
        if legal:
            set_state_after(board, oriented(code, turn), position)
            key_after = board_key(position.board)
            verdicts[index] = PLAYS_ON if list_moves(position, listed) else MATES
        elif count and code == NO_MOVE:
            verdicts[index] = HAS_NO_MOVE


def compile_kernels() -> None:
    """Fill the kernel cache for export and import."""
    moves = np.array([move_from_usi("7g7f")], np.uint16)
    judge(decode_positions(HCP, encode_positions(HCP, parse_sfen(START_SFEN), moves)), moves)
