"""SFEN text. It is read strictly, and written by a kernel, as files hold millions of positions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, routine
from kifumill_core.shogi.notation import PIECE_LETTERS, square_name
from kifumill_core.shogi.pieces import (
    BASE_KIND_MASK,
    BISHOP,
    ENEMY,
    GOLD,
    KIND_MASK,
    KING,
    KNIGHT,
    LANCE,
    PAWN,
    PROMOTED,
    ROOK,
    SILVER,
)
from kifumill_core.system.errors import KifumillError


class Setup(NamedTuple):
    """A position in real coordinates. White's pieces are 16 + kind."""

    board: NDArray[np.uint8]  # (81,)
    hands: NDArray[np.uint8]  # (2, 7): Black's then White's, by kind - 1
    turn: int
    move_number: int


_NAMES = ("", "pawn", "lance", "knight", "silver", "bishop", "rook", "gold")
_IN_A_SET = (0, 18, 4, 4, 4, 2, 2, 4)
HAND_ORDER = (ROOK, BISHOP, GOLD, SILVER, KNIGHT, LANCE, PAWN)
"""In which SFEN, CSA and KIF list a hand."""
_SIDES = (("Black", 0), ("White", ENEMY))

_BLACK_SYMBOLS = {kind: PIECE_LETTERS[kind] for kind in range(PAWN, KING + 1)} | {
    kind + PROMOTED: "+" + PIECE_LETTERS[kind] for kind in range(PAWN, GOLD)
}
_SYMBOLS = _BLACK_SYMBOLS | {ENEMY + kind: text.lower() for kind, text in _BLACK_SYMBOLS.items()}
_CELLS = {text: [piece] for piece, text in _SYMBOLS.items()} | {
    str(gap): [0] * gap for gap in range(1, 10)
}
_CELL = re.compile(r"\+.|[0-9]+|.", re.S)
_HAND_ENTRY = re.compile(r"([1-9][0-9]?)?([PLNSBRGplnsbrg])")
_HAND = re.compile(f"-|(?:{_HAND_ENTRY.pattern})+")
_PIECE_CODES = bytes([0, *_SYMBOLS])
_LETTERS = np.array([ord(_SYMBOLS.get(piece, " ")[-1]) for piece in range(256)], np.uint8)
_SPACE, _PLUS, _DASH, _SLASH, _ZERO, _B, _W, _NEWLINE = b" +-/0bw\n"
_MOST_BYTES = 232  # of 81 promoted pieces and 14 three-digit counts, with what parts the fields
Bytes = NDArray[np.uint8]


def parse_sfen(text: str) -> Setup:
    """Read and check all that needs no move generation. The move number may be left out."""
    try:
        fields = text.split()
        if len(fields) not in (3, 4):
            raise KifumillError(
                f"it has {len(fields)} fields, not board, turn, hands and move number"
            )
        if fields[1] not in ("b", "w"):
            raise KifumillError(f"the turn is {fields[1]!r}, not b or w")
        number = fields[3] if len(fields) == 4 else "1"
        if not re.fullmatch(r"[0-9]{1,9}", number) or int(number) == 0:
            raise KifumillError(f"the move number is {number!r}, not a whole number from 1")
        board, hands = _parse_board(fields[0]), _parse_hands(fields[2])
        _check_placement(board)
        _check_material(board, hands)
    except KifumillError as error:
        raise invalid_sfen(text, str(error)) from None
    squares = np.frombuffer(bytearray(board), np.uint8)
    return Setup(squares, np.array(hands, np.uint8), int(fields[1] == "w"), int(number))


def invalid_sfen(text: str, reason: str) -> KifumillError:
    """The error to raise for an SFEN, cut to a length that fits a message."""
    return KifumillError(f"invalid SFEN {text[:200]!r}: {reason[:200]}")


def _parse_board(text: str) -> bytearray:
    ranks = text.split("/")
    if len(ranks) != 9:
        raise KifumillError(f"the board has {len(ranks)} ranks, not 9")
    board = bytearray(81)
    for rank, line in enumerate(ranks):
        pieces: list[int] = []
        for cell in _CELL.findall(line):
            if cell not in _CELLS:
                raise KifumillError(f"{cell!r} in rank {rank + 1} is no piece, nor a gap of 1 to 9")
            pieces += _CELLS[cell]
        if len(pieces) != 9:
            raise KifumillError(f"rank {rank + 1} has {len(pieces)} squares, not 9")
        board[rank::9] = pieces[::-1]
    return board


def _parse_hands(text: str) -> list[list[int]]:
    if not _HAND.fullmatch(text):
        raise KifumillError(f"the hands are {text!r}, not - or a list such as R2Pb")
    hands = [[0] * 7, [0] * 7]
    for number, letter in _HAND_ENTRY.findall(text):
        hand, index = hands[letter.islower()], PIECE_LETTERS.index(letter.upper()) - 1
        if hand[index]:
            raise KifumillError(f"the hands name {letter} twice")
        hand[index] = int(number or 1)
    return hands


def _check_placement(board: bytearray) -> None:
    for name, side in _SIDES:
        if (kings := board.count(side + KING)) != 1:
            raise KifumillError(f"{name} has {kings} kings, not one")
        for file in range(9):
            if board.count(side + PAWN, 9 * file, 9 * file + 9) > 1:
                raise KifumillError(f"{name} has two unpromoted pawns on file {file + 1}")
        for kind, depth in ((PAWN, 0), (LANCE, 0), (KNIGHT, 0), (KNIGHT, 1)):
            rank = 8 - depth if side else depth
            if (file := board[rank::9].find(side + kind)) >= 0:
                place = square_name(9 * file + rank)
                raise KifumillError(f"{name}'s {_NAMES[kind]} on {place} could never move")


_BASE_KINDS = bytes(piece & BASE_KIND_MASK for piece in range(256))


def _check_material(board: bytearray, hands: list[list[int]]) -> None:
    kinds = board.translate(_BASE_KINDS)
    for kind in range(PAWN, GOLD + 1):
        total = kinds.count(kind) + hands[0][kind - 1] + hands[1][kind - 1]
        if total > _IN_A_SET[kind]:
            raise KifumillError(f"it has {total} {_NAMES[kind]}s, and a set has {_IN_A_SET[kind]}")


def format_sfen(setup: Setup) -> str:
    """The SFEN of one position. Raises KifumillError for a code that is no piece."""
    if strays := setup.board.tobytes().translate(None, _PIECE_CODES):
        raise KifumillError(f"{strays[0]} is not the code of a piece")
    turns = np.array([setup.turn], np.uint8)
    return format_sfens(setup.board[None], setup.hands[None], turns, setup.move_number)[0]


def format_sfens(
    boards: Bytes, hands: Bytes, turns: Bytes, move_numbers: Sequence[int] | int = 1
) -> list[str]:
    """The SFENs of (n, 81) boards, (n, 2, 7) hands and (n,) turns, each as in a `Setup`."""
    if boards.shape != (len(turns), 81) or hands.shape != (len(turns), 2, 7):
        raise ValueError(f"{boards.shape} and {hands.shape} are not {len(turns)} positions")
    text = np.empty(len(turns) * _MOST_BYTES, np.uint8)
    boards, hands, turns = (np.array(each, np.uint8, order="C") for each in (boards, hands, turns))
    size = _spell_all(boards, hands, turns, text)
    numbers = move_numbers if isinstance(move_numbers, Sequence) else [move_numbers] * len(turns)
    lines = text[:size].tobytes().replace(b"\n", b" %d\n") % tuple(numbers)
    return lines.decode().split("\n")[:-1]


@inline
def _append(text: Bytes, at: int, character: int) -> int:
    text[at] = character
    return at + 1


@routine
def _spell_board(board: Bytes, text: Bytes, at: int) -> int:
    for rank in range(9):
        gap = 0
        for file in range(8, -1, -1):
            piece = board[9 * file + rank]
            gap += piece == 0
            if gap and (piece or file == 0):
                at, gap = _append(text, at, _ZERO + gap), 0
            if piece & KIND_MASK > KING:
                at = _append(text, at, _PLUS)
            if piece:
                at = _append(text, at, _LETTERS[piece])
        at = _append(text, at, _SLASH if rank < 8 else _SPACE)
    return at


@routine
def _spell_hands(hands: Bytes, text: Bytes, start: int) -> int:
    at = start
    for side in range(2):
        for kind in HAND_ORDER:
            count = hands[side, kind - 1]
            for unit in (100, 10, 1):
                if count >= max(unit, 2):
                    at = _append(text, at, _ZERO + count // unit % 10)
            if count:
                at = _append(text, at, _LETTERS[kind + ENEMY * side])
    return at if at > start else _append(text, at, _DASH)


@kernel
def _spell_all(boards: Bytes, hands: Bytes, turns: Bytes, text: Bytes) -> int:
    """Write a line for each position, without its move number. Give the length of them all."""
    at = 0
    for index in range(len(boards)):
        at = _spell_board(boards[index], text, at)
        at = _append(text, at, _W if turns[index] else _B)
        at = _spell_hands(hands[index], text, _append(text, at, _SPACE))
        at = _append(text, at, _NEWLINE)
    return at
