"""Choosing a move from the engine's book."""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from kifumill.data.stamps import Origin
from kifumill.usi.options import BookRules
from kifumill.usi.search import Request
from kifumill_core.formats.books.book_moves import BookMove
from kifumill_core.formats.books.likely_lines import times_played
from kifumill_core.formats.books.lookup import BookLookup
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.shogi.position import Position


class EngineBook:
    """The book at `path`, as it was when this was made. `remark` gets its faults."""

    def __init__(self, path: Path, remark: Callable[[str], None]) -> None:
        self.path, self._book = path, BookLookup(path, remark)
        self._origin, self._draws = Origin.of(path), random.Random()
        remark(f"the book {path} has {len(self._book):,} positions")

    def is_unchanged(self) -> bool:
        return self.path.is_file() and Origin.of(self.path) == self._origin

    def best_moves(self, position: Position, rules: BookRules, request: Request) -> list[str]:
        """As `UsiSearch.best_moves`, or nothing if the search is to choose.

        A position that has occurred before is left to the search, since the book cannot know that
        a repetition is under way, or who would lose by it.
        """
        is_late = position.setup().move_number > rules.last_move_number
        if is_late or position.can_declare() or _has_occurred_before(position):
            return []
        listed = self._book.moves(position)
        if request.only:
            listed = [move for move in listed if move.code in request.only]
        if not (moves := _allowed(listed, rules)):
            return []
        counts = list(map(times_played, moves))
        (chosen,) = self._draws.choices(moves, counts if rules.by_count and any(counts) else None)
        others = sorted((move for move in listed if move is not chosen), key=_score, reverse=True)
        request.tell("info string book move")
        for rank, move in enumerate([chosen, *others][: request.lines], 1):
            label = f"multipv {rank} " * (request.lines > 1)
            score = "" if move.score is None else f"score cp {move.score} "
            line = " ".join(self._line(position, move))
            request.tell(f"info {label}depth {move.depth or 0} {score}pv {line}")
        return self._line(position, chosen)

    def _line(self, position: Position, move: BookMove) -> list[str]:
        """The move, and the reply that the book expects: its own, or the next position's best."""
        following = position.copy()
        following.push_code(move.code)
        replies = [move.ponder]
        if move.ponder not in following.legal_codes():
            ranked = sorted(self._book.moves(following), key=_score, reverse=True)
            replies = [reply.code for reply in ranked[:1]]
        return list(map(move_to_usi, [move.code, *replies]))


def _allowed(moves: Sequence[BookMove], rules: BookRules) -> Sequence[BookMove]:
    """A move without a score may be played only if none has one."""
    if rules.least_depth:
        moves = [move for move in moves if (move.depth or 0) >= rules.least_depth]
    if all(move.score is None for move in moves):
        return moves
    least = max(max(map(_score, moves)) - rules.most_loss, rules.least_score)
    return [move for move in moves if _score(move) >= least]


def _score(move: BookMove) -> float:
    return -math.inf if move.score is None else move.score


def _has_occurred_before(position: Position) -> bool:
    keys = position.trail()["key"]
    return bool((keys[:-1] == keys[-1]).any())
