"""The start positions of many stored games as boards, in one kernel call.

The kernel reads SFENs as kifumill writes them. It passes over any other text, and any position that
breaks a rule. `read_board` then reads that one, or names its fault.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, routine, signed
from kifumill_core.shogi.bitboard import count
from kifumill_core.shogi.board import BOARD, Board, squares_where, turn_round
from kifumill_core.shogi.board_state import BoardState, attackers, new_board_state, set_state
from kifumill_core.shogi.notation import PIECE_LETTERS
from kifumill_core.shogi.packing import Boards, read_board
from kifumill_core.shogi.pieces import (
    BASE_KIND_MASK,
    ENEMY,
    GOLD,
    KIND_MASK,
    KING,
    KNIGHT,
    LANCE,
    OWN,
    PAWN,
    PROMOTED,
)

Text = NDArray[np.uint8]
"""ASCII, with a zero after each SFEN. No step of the reader goes past a zero."""

_IN_A_SET = (0, 18, 4, 4, 4, 2, 2, 4)
_FAILED = -1
_LARGEST_NUMBER = 999_999_999
_SPACE, _PLUS, _DASH, _SLASH, _ZERO, _NINE, _BLACK, _WHITE = b" +-/09bw"


def _pieces_by_letter() -> NDArray[np.uint8]:
    pieces = np.zeros(256, np.uint8)
    for kind in range(PAWN, KING + 1):
        letter = PIECE_LETTERS[kind]
        pieces[ord(letter)], pieces[ord(letter.lower())] = kind, ENEMY + kind
    return pieces


_PIECES = _pieces_by_letter()


def read_boards(sfens: Sequence[str]) -> tuple[Boards, NDArray[np.int64]]:
    """`read_board` in bulk: (n,) boards that face their sides to move, and (n,) move numbers."""
    text = np.frombuffer("\0".join([*sfens, ""]).encode("ascii", "replace"), np.uint8)
    lengths = np.fromiter(map(len, sfens), np.int64, len(sfens))
    boards, numbers = np.zeros(len(sfens), BOARD), np.zeros(len(sfens), np.int64)
    _read_all(text, lengths, boards, numbers)
    for index in np.flatnonzero(numbers == 0).tolist():
        boards[index : index + 1], numbers[index] = read_board(sfens[index])
    return boards, numbers


def have_handicap(boards: Boards) -> NDArray[np.bool_]:
    """(n,): whether any piece of the set is neither on the board nor in a hand."""
    held = (boards["hand"] + boards["enemy_hand"]).sum(axis=1)
    return np.count_nonzero(boards["squares"], axis=1) + held < sum(_IN_A_SET) + 2


@inline
def _is_stuck(piece: int, rank: int) -> bool:
    """Whether a piece could never move from a rank."""
    kind, ranks_ahead = piece & KIND_MASK, 8 - rank if piece & ENEMY else rank
    return kind <= KNIGHT and ranks_ahead < (1 if kind <= LANCE else 2)


@routine
def _read_squares(text: Text, at: int, board: Board) -> int:
    """Like the other steps, it gives the place after the space that ends its field."""
    pawn_files = 0  # a bit for each file of each side
    for rank in range(9):
        file = 8
        while file >= 0:
            if _ZERO < text[at] <= _NINE:
                file, at = file - (signed(text[at]) - _ZERO), at + 1
                if _ZERO <= text[at] <= _NINE:
                    return _FAILED
                continue
            promoted = signed(text[at] == _PLUS)
            plain = signed(_PIECES[text[at + promoted]])
            piece = plain + PROMOTED * promoted
            pawn_file = signed(piece & KIND_MASK == PAWN) << file + (piece & ENEMY)
            is_piece = plain != 0 and not (promoted and plain & KIND_MASK >= GOLD)
            if not is_piece or _is_stuck(piece, rank) or pawn_files & pawn_file:
                return _FAILED
            board.squares[9 * file + rank] = piece
            file, at, pawn_files = file - 1, at + promoted + 1, pawn_files | pawn_file
        if file != -1 or text[at] != (_SLASH if rank < 8 else _SPACE):
            return _FAILED
        at += 1
    return at


@inline
def _read_number(text: Text, at: int) -> tuple[int, int]:
    """The number, or 0 if there is none, and the place after it."""
    number = 0
    if text[at] != _ZERO:
        while _ZERO <= text[at] <= _NINE and number <= _LARGEST_NUMBER // 10:
            number, at = 10 * number + signed(text[at]) - _ZERO, at + 1
    return number, at


@routine
def _read_hands(text: Text, at: int, board: Board) -> int:
    if text[at] == _DASH and text[at + 1] == _SPACE:
        return at + 2
    while True:
        number, at = _read_number(text, at)
        piece = _PIECES[text[at]]
        kind, hand = piece & BASE_KIND_MASK, board.enemy_hand if piece & ENEMY else board.hand
        if not kind or number > _IN_A_SET[kind] or hand[kind - 1]:
            return _FAILED
        hand[kind - 1], at = max(1, number), at + 1
        if text[at] == _SPACE:
            return at + 1


@inline
def _has_pieces_of_one_set(board: Board) -> bool:
    fits = True
    for kind in range(PAWN, GOLD + 1):
        held = signed(board.hand[kind - 1]) + signed(board.enemy_hand[kind - 1])
        fits &= count(squares_where(board, BASE_KIND_MASK, kind)) + held <= _IN_A_SET[kind]
    for side in (OWN, ENEMY):
        fits &= count(squares_where(board, ENEMY | KIND_MASK, side + KING)) == 1
    return fits


@routine
def _read(text: Text, start: int, end: int, board: Board, position: BoardState) -> int:
    """Fill a board that is all zeros. Gives the move number, or 0 if it passes the SFEN over."""
    at = _read_squares(text, start, board)
    if at == _FAILED or text[at] not in (_BLACK, _WHITE) or text[at + 1] != _SPACE:
        return 0
    white_moves, at = text[at] == _WHITE, _read_hands(text, at + 2, board)
    if at == _FAILED or not _has_pieces_of_one_set(board):
        return 0
    number, at = _read_number(text, at)
    if white_moves:
        turn_round(board, board)
    set_state(board, position)
    return number if at == end and not attackers(position, OWN, position.enemy_king) else 0


@kernel
def _read_all(text: Text, lengths: Any, boards: Boards, numbers: Any) -> None:
    position, start = new_board_state(), 0
    for index in range(len(lengths)):
        numbers[index] = _read(text, start, start + lengths[index], boards[index], position)
        start += lengths[index] + 1
