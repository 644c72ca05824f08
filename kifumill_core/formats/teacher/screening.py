"""Checks the records of hcpe and PSV by the rules, in bulk, as a file holds tens of millions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.teacher.huffman import HCP, Decoded, decode_positions, encode_positions
from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.shogi.attacks import FAR_RANK, FAR_TWO_RANKS, HOME_RANK, NOWHERE, attacks, bit
from kifumill_core.shogi.bitboard import Bitboard, count, subtract
from kifumill_core.shogi.board import (
    BOARD,
    NO_MOVE,
    board_key,
    oriented,
    origin_of,
    target_of,
    turn_round,
)
from kifumill_core.shogi.board_state import (
    BoardState,
    attackers,
    new_board_state,
    set_state,
    set_state_after,
)
from kifumill_core.shogi.moves import (
    MoveList,
    king_escapes,
    list_moves,
    living_room,
    new_move_list,
    pin_room,
    promotion_room,
)
from kifumill_core.shogi.notation import DROP, PROMOTES, START_SFEN, move_from_usi
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.pieces import GOLD, LAST_SQUARE, OWN, PAWN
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


@inline
def _is_move(code: int) -> bool:
    """Whether a code is well-formed, so that its squares may be looked up."""
    return code < 2 * PROMOTES and target_of(code) <= LAST_SQUARE and origin_of(code) <= DROP + GOLD


@inline
def _are_on_different_files(pawns: Bitboard) -> bool:
    """None may be on the home rank, whose bit the subtraction borrows in each file with a pawn."""
    return count(subtract(HOME_RANK, pawns) & HOME_RANK) + count(pawns) == 9


@routine
def is_possible(position: BoardState) -> bool:
    """No piece that could never move, no two pawns on a file, and no king that can be taken."""
    own, enemy, runners = position.own, position.enemy, position.pawns | position.lances
    stuck = own & (runners & FAR_RANK | position.knights & FAR_TWO_RANKS)
    stuck |= enemy & (runners & HOME_RANK | position.knights & (HOME_RANK | HOME_RANK >> 1))
    return (
        not stuck
        and _are_on_different_files((position.pawns & own) >> 1)
        and _are_on_different_files(position.pawns & enemy)
        and not attackers(position, OWN, position.enemy_king)
    )


@inline
def _plain_targets(position: BoardState, origin: int, promotes: int) -> Bitboard:
    """Where a piece may go while there is no check. None for the king, or for a pawn's drop."""
    if origin > DROP:
        kind = origin - DROP
        held = PAWN < kind <= GOLD and not promotes and position.board.hand[kind - 1]
        return living_room(kind) & ~position.occupied if held else NOWHERE
    if origin == position.king or not position.own & bit(origin):
        return NOWHERE
    kind = position.board.squares[origin]
    room = promotion_room(kind, origin) if promotes else living_room(kind)
    reached = attacks(kind, origin, position.occupied) & ~position.own
    return reached & room & pin_room(position, origin)


@routine
def _is_legal(position: BoardState, move: int, listed: MoveList) -> bool:
    """Most moves are settled without the list of all, which costs more than the rest together."""
    targets = _plain_targets(position, origin_of(move), move & PROMOTES)
    if not position.checkers and targets & bit(target_of(move)):
        return True
    found = False
    for entry in range(np.uint64(list_moves(position, listed))):
        found |= listed[entry] == move
    return found


@routine
def _can_move(position: BoardState, listed: MoveList) -> bool:
    return bool(king_escapes(position)) or list_moves(position, listed) > 0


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
        if not is_possible(position):
            continue
        move = oriented(signed(code), turn)
        if _is_move(code) and _is_legal(position, move, listed):
            set_state_after(board, move, position)
            key_after = board_key(position.board)
            verdicts[index] = PLAYS_ON if _can_move(position, listed) else MATES
        elif code == NO_MOVE and _can_move(position, listed):
            verdicts[index] = HAS_NO_MOVE


def compile_kernels() -> None:
    """Fill the kernel cache for export and import."""
    moves = np.array([move_from_usi("7g7f")], np.uint16)
    judge(decode_positions(HCP, encode_positions(HCP, parse_sfen(START_SFEN), moves)), moves)
