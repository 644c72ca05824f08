"""Checks packed positions and their moves by the rules, in bulk, as a file holds millions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import MAX_PLIES, NO_POSITION
from kifumill_core.formats.teacher.huffman import HCP, Bytes, Codec, new_hands, unpack_board
from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.shogi.attacks import (
    EVERYWHERE,
    FAR_RANK,
    FAR_TWO_RANKS,
    HOME_RANK,
    NOWHERE,
    attacks,
    bit,
)
from kifumill_core.shogi.bitboard import Bitboard, count, subtract
from kifumill_core.shogi.board import (
    BOARD,
    NO_MOVE,
    Board,
    board_key,
    copy_board,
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
    pawn_drops,
    pin_room,
    promotion_room,
)
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.pieces import GOLD, LAST_SQUARE, OWN, PAWN
from kifumill_core.shogi.sfen import format_sfens

SOUND, MATES, UNREADABLE, IMPOSSIBLE, ILLEGAL_MOVE, NO_RESULT, TOO_LONG = range(7)
"""Verdicts on a record. `MATES` is a sound one whose move mates, and those after it are bad."""
CAUSES = {
    UNREADABLE: NO_POSITION,
    IMPOSSIBLE: "its position breaks the rules",
    ILLEGAL_MOVE: "the game has an illegal move",
    NO_RESULT: "its result is not a win, a loss or a draw",
    TOO_LONG: f"the game has over {MAX_PLIES:,} moves",
}
_ORIGINS, _TARGETS = np.divmod(np.arange(1 << 16) % PROMOTES, 128)
IS_MOVE = (_TARGETS <= LAST_SQUARE) & (_ORIGINS <= DROP + GOLD) & (_ORIGINS != _TARGETS)
"""By 16-bit code: whether it is a well-formed Apery move, legal or not."""
IS_MOVE[PROMOTES:] &= _ORIGINS[PROMOTES:] <= DROP
IS_MOVE[2 * PROMOTES :] = False


class Verdicts(NamedTuple):
    """What the rules say of n records."""

    verdicts: Bytes
    """(n,)."""
    boards: Boards
    """(n,): each position, turned to face its side to move. Junk where it is unreadable."""
    follows: NDArray[np.bool_]
    """(n,): whether the move of the record before leads to this record's position."""


def judge(
    codec: Codec, rows: Bytes, moves: NDArray[np.uint16] | None = None, plays: bool = True
) -> Verdicts:
    """Each of the n `rows` begins with a packed position. Without `moves`, only that is checked.

    `moves` is (n,): Apery codes in real coordinates. 0 is no move, which is legal where any is.
    Unless it `plays` the moves, no verdict is `MATES` and no record `follows`.
    """
    count = len(rows)
    out = Verdicts(np.empty(count, np.uint8), np.zeros(count, BOARD), np.zeros(count, np.bool_))
    codes = np.array([] if moves is None else moves, np.uint16)
    _judge_all(codec, np.require(rows, np.uint8, ["C", "W"]), codes, plays, new_hands(), out)
    return out


def judge_games(
    starts: Bytes, plies: NDArray[np.int64], codes: Any
) -> tuple[Bytes, Boards, Boards]:
    """Replay n games from their (n, 32) HCPs, their (n,) lengths and all their m Apery codes.

    Gives (n,) verdicts, the (n,) first boards, and the (m,) boards before the moves. A board faces
    its side to move, and those of a bad game are junk.
    """
    verdicts, firsts, _ = judge(HCP, starts)
    verdicts[(verdicts == SOUND) & (plies > MAX_PLIES)] = TOO_LONG
    _replay_all(firsts, plies, codes, verdicts, boards := np.zeros(len(codes), BOARD))
    return verdicts, firsts, boards


def decode_sfens(codec: Codec, rows: Bytes, move_numbers: Sequence[int] | int = 1) -> list[str]:
    """Of the packed positions that the rows begin with. Empty where the bytes are no position."""
    verdicts, boards, _ = judge(codec, rows)
    pairs = zip(sfens_of(boards, move_numbers), verdicts.tolist(), strict=True)
    return ["" if verdict == UNREADABLE else sfen for sfen, verdict in pairs]


def sfens_of(boards: Boards, move_numbers: Sequence[int] | int) -> list[str]:
    """The SFENs of `Verdicts.boards`, which are junk for unreadable records."""
    real = np.empty_like(boards)
    _face_black(boards, real)
    hands = np.stack([real["hand"], real["enemy_hand"]], axis=1)
    return format_sfens(real["squares"], hands, boards["turn"], move_numbers)


@kernel
def _face_black(boards: Boards, real: Boards) -> None:
    for index in range(len(boards)):
        if boards[index].turn:
            turn_round(boards[index], real[index])
        else:
            copy_board(boards[index], real[index])


@inline
def has_squares(code: int) -> bool:
    """Whether a move's origin and target exist, so that they may be looked up."""
    return code < 2 * PROMOTES and target_of(code) <= LAST_SQUARE and origin_of(code) <= DROP + GOLD


@inline
def _are_on_different_files(pawns: Bitboard) -> bool:
    """None may be on the home rank, whose bit the subtraction borrows in each file with a pawn."""
    return count(subtract(HOME_RANK, pawns) & HOME_RANK) + count(pawns) == 9


@routine
def _is_possible(position: BoardState) -> bool:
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
    """Where a piece may go while there is no check. It is not the king."""
    if origin > DROP:
        kind, empty = origin - DROP, EVERYWHERE & ~position.occupied
        if promotes or not position.board.hand[kind - 1]:
            return NOWHERE
        return pawn_drops(position, empty) if kind == PAWN else living_room(kind) & empty
    if not position.own & bit(origin):
        return NOWHERE
    kind = position.board.squares[origin]
    room = promotion_room(kind, origin) if promotes else living_room(kind)
    reached = attacks(kind, origin, position.occupied) & ~position.own
    return reached & room & pin_room(position, origin)


@routine
def _is_legal(position: BoardState, move: int, listed: MoveList) -> bool:
    """`has_squares` holds for the move. Only in check does it take the list of all moves."""
    origin, target, promotes = origin_of(move), bit(target_of(move)), move & PROMOTES
    if origin == position.king:
        return not promotes and bool(king_escapes(position) & target)
    if not position.checkers:
        return bool(_plain_targets(position, origin, promotes) & target)
    found = False
    for entry in range(np.uint64(list_moves(position, listed))):
        found |= listed[entry] == move
    return found


@routine
def _can_move(position: BoardState, listed: MoveList) -> bool:
    return bool(king_escapes(position)) or list_moves(position, listed) > 0


@inline
def _unpack(codec: Codec, row: Bytes, hands: Bytes, board: Board, position: BoardState) -> int:
    """Put the position that `row` begins with into `board` and `position`. Gives the verdict."""
    if not unpack_board(codec, row, hands, board):
        return UNREADABLE
    set_state(board, position)
    return SOUND if _is_possible(position) else IMPOSSIBLE


@kernel
def _judge_all(
    codec: Codec, rows: Bytes, codes: Any, plays: bool, hands: Bytes, out: Verdicts
) -> None:
    """`codes` is empty if only the positions are to be checked."""
    position, listed, key_after = new_board_state(), new_move_list(), 0
    for index in range(len(rows)):
        board, expected, key_after = out.boards[index], key_after, 0
        verdict = _unpack(codec, rows[index], hands, board, position)
        if verdict == SOUND and len(codes):
            out.follows[index] = plays and board_key(board) == expected
            code = signed(codes[index])
            move = oriented(code, board.turn)
            if has_squares(code) and _is_legal(position, move, listed):
                if plays:
                    set_state_after(board, move, position)
                    key_after = board_key(position.board)
                    verdict = SOUND if _can_move(position, listed) else MATES
            elif code != NO_MOVE or not _can_move(position, listed):
                verdict = ILLEGAL_MOVE
        out.verdicts[index] = verdict


@kernel
def _replay_all(starts: Boards, plies: Any, codes: Any, verdicts: Bytes, boards: Boards) -> None:
    position, listed, end = new_board_state(), new_move_list(), 0
    for game in range(len(plies)):
        first, end = end, end + plies[game]
        if verdicts[game] != SOUND:
            continue
        set_state(starts[game], position)
        for ply in range(first, end):
            copy_board(position.board, boards[ply])
            code = signed(codes[ply])
            move = oriented(code, position.board.turn)
            if not (has_squares(code) and _is_legal(position, move, listed)):
                verdicts[game] = ILLEGAL_MOVE
                break
            set_state_after(boards[ply], move, position)
