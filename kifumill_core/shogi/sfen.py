"""SFEN text, read strictly."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.shogi.notation import PIECE_LETTERS, square_name
from kifumill_core.shogi.pieces import (
    BASE_KIND_MASK,
    BISHOP,
    ENEMY,
    GOLD,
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
_HAND_ORDER = (ROOK, BISHOP, GOLD, SILVER, KNIGHT, LANCE, PAWN)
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
_EMPTY_RUN = re.compile(r"\.+")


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
    """Raises KifumillError for a code that is no piece."""
    try:
        cells = [_SYMBOLS[piece] if piece else "." for piece in setup.board.tolist()]
    except KeyError as error:
        raise KifumillError(f"{error} is not the code of a piece") from None
    ranks = "/".join("".join(cells[72 + rank :: -9]) for rank in range(9))
    hands = "".join(
        f"{hand[kind - 1] if hand[kind - 1] > 1 else ''}{_SYMBOLS[side + kind]}"
        for (_, side), hand in zip(_SIDES, setup.hands.tolist(), strict=True)
        for kind in _HAND_ORDER
        if hand[kind - 1]
    )
    board = _EMPTY_RUN.sub(lambda run: str(len(run[0])), ranks)
    return f"{board} {'bw'[setup.turn]} {hands or '-'} {setup.move_number}"
