"""Writing YaneuraOu's text book, `.db`, many positions at a time. `book_moves.py` reads it.

YaneuraOu can look a position up on disk by a binary search. That needs `HEADER` on the first line,
the `sfen` lines in the order of their bytes, each position once, and no empty line.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.shogi.notation import move_to_usi

MISSING = np.iinfo(np.int64).min
"""Stands for a number that the book does not give."""

Numbers = NDArray[np.int64]


class MoveColumns(NamedTuple):
    """The fields of `BookMove`, for many moves. Each array has a row for each move."""

    codes: NDArray[np.uint16]
    ponders: NDArray[np.uint16]
    scores: Numbers
    depths: Numbers
    counts: Numbers
    comments: dict[int, str]
    """By row, for the moves that have any."""


def format_entries(
    sfens: Sequence[str], sizes: Sequence[int], moves: MoveColumns, comments: Mapping[int, str]
) -> bytes:
    """The lines of some positions, in the given order.

    sfens: With their move numbers.
    sizes: How many of `moves` belong to each position.
    comments: By index in `sfens`.
    """
    move_lines, lines, first = _move_lines(moves), [], 0
    for index, (sfen, size) in enumerate(zip(sfens, sizes, strict=True)):
        lines.append(f"sfen {sfen}\n")
        if index in comments:
            lines.append(_comment_lines(comments[index]))
        lines += move_lines[first : first + size]
        first += size
    return "".join(lines).encode()


def _move_lines(moves: MoveColumns) -> list[str]:
    names = _move_names()
    columns = names[moves.codes], names[moves.ponders], *map(_words, moves[2:5])
    lines = [
        f"{move} {ponder} {score} {depth} {count}\n"
        for move, ponder, score, depth, count in zip(*map(list, columns), strict=True)
    ]
    # ShogiHome takes no `none` for a count.
    for row in np.flatnonzero(moves.counts == MISSING).tolist():
        lines[row] = lines[row].removesuffix(" none\n") + "\n"
    for row, comment in moves.comments.items():
        lines[row] += _comment_lines(comment)
    return lines


def _words(numbers: Numbers) -> NDArray[np.object_]:
    """A column has few different numbers, so each is spelled once."""
    distinct, places = np.unique(numbers, return_inverse=True)
    words = ["none" if number == MISSING else str(number) for number in distinct.tolist()]
    return np.array(words, object)[places]


@cache
def _move_names() -> NDArray[np.object_]:
    return np.array(["none", *map(move_to_usi, range(1, 1 << 15))], object)


def _comment_lines(comment: str) -> str:
    return "".join(f"#{line}\n" for line in comment.split("\n"))
