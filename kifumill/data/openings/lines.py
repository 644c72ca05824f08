"""A line that may become an opening, and what a search makes of it."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

from kifumill_core.formats.books.book_moves import position_key
from kifumill_core.formats.scores import SCALE, to_scores
from kifumill_core.shogi.position import Position


class Line(msgspec.Struct, frozen=True, array_like=True):
    """Legal moves from a start."""

    sfen: str
    moves: tuple[int, ...]
    """Apery codes in real coordinates."""
    end: str
    """The `position_key` of the position after them. Empty if the game is over there."""

    @classmethod
    def of(cls, position: Position) -> Self:
        end = "" if position.outcome(declare=True) else position_key(position.sfen())
        return cls(position.start_sfen, tuple(position.move_codes), end)


class Verdict(msgspec.Struct, frozen=True, array_like=True):
    """A search of the position at a line's end."""

    line: Line
    value: float
    """The chance that the side to move wins."""
    move: int
    """Its best move, as an Apery code."""

    def score(self, scale: float = SCALE) -> int:
        """For the side to move."""
        return int(to_scores(np.array([self.value], np.float32), scale)[0])


def replayed(sfen: str, moves: Sequence[int]) -> Position:
    """The position after the moves, or after those of them that come before the game's end."""
    position = Position(sfen)
    for code in moves:
        if position.outcome():
            break
        position.push_code(code)
    return position
