"""USI move text and Apery `move16` codes, in real board coordinates. Needs no kernel."""

import re

from kifumill_core.system.errors import KifumillError

START_SFEN = "lnsgkgsnl/1r5b1/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL b - 1"
PIECE_LETTERS = " PLNSBRGK"
"""Indexed by piece kind."""

# A move holds its destination in bits 0-6, and in bits 7-13 its origin or DROP + piece kind.
DROP = 80
PROMOTES = 1 << 14

_USI_MOVE = re.compile(r"(?:([PLNSBRG])\*|([1-9][a-i]))([1-9][a-i])(\+?)")


def square_name(square: int) -> str:
    """Such as "7g", for square 9 x (file - 1) + (rank - 1)."""
    return f"{square // 9 + 1}{'abcdefghi'[square % 9]}"


def _square(name: str) -> int:
    return 9 * (int(name[0]) - 1) + ord(name[1]) - ord("a")


def move_to_usi(code: int) -> str:
    """A code that is no move at all comes back in hex, so that an error can still name it."""
    target, origin = code & 127, code >> 7 & 127
    if code >> 15 or target > 80 or origin > DROP + 7 or (origin > DROP and code & PROMOTES):
        return f"{code:#06x}"
    if origin > DROP:
        return f"{PIECE_LETTERS[origin - DROP]}*{square_name(target)}"
    return square_name(origin) + square_name(target) + ("+" if code & PROMOTES else "")


def move_from_usi(text: str) -> int:
    """The code of a move such as 7g7f, legal or not. Raises KifumillError for other text."""
    match = _USI_MOVE.fullmatch(text)
    if match is None or (match[1] and match[4]):
        raise KifumillError(f"{text!r} is not a USI move such as 7g7f, 8h2b+ or P*5e")
    dropped, origin, target, promotes = match.groups()
    source = DROP + PIECE_LETTERS.index(dropped) if dropped else _square(origin)
    return _square(target) | source << 7 | (PROMOTES if promotes else 0)
