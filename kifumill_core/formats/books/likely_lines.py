"""Drawing lines from a `.db` book, each as often as play by the book would follow it."""

import logging
import random
from collections.abc import Sequence
from functools import lru_cache, reduce
from pathlib import Path

from kifumill_core.formats.books.book_moves import (
    EXTENSION,
    BookEntry,
    BookMove,
    position_key,
    read_book,
)
from kifumill_core.formats.books.lookup import BookLookup
from kifumill_core.formats.packing.archives import content_extension
from kifumill_core.records.game import Opening
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import ProgressLines

HALVING_LOSS = 20
"""A move is half as likely as the best one for each so many centipawns that it gives away."""
_REMEMBERED_POSITIONS = 1 << 15
_MOST_MISSES = 1000
"""After so many draws in a row without a new line, a sample takes the book to have no more."""

log = logging.getLogger(__name__)


def times_played(move: BookMove) -> int:
    """Its count, which is 1 where the book gives none."""
    return 1 if move.count is None else max(move.count, 0)


def likelihoods(moves: Sequence[BookMove]) -> list[float]:
    """Weights for one position's moves: their counts if those differ, and otherwise by score."""
    counts = list(map(times_played, moves))
    if len(set(counts)) > 1:
        return list(map(float, counts))
    scores = [move.score for move in moves if move.score is not None]
    if not scores:
        return [1.0] * len(moves)
    best = max(scores)
    return [
        0.0 if move.score is None else 2 ** ((move.score - best) / HALVING_LOSS) for move in moves
    ]


class LikelyLines:
    """The lines of the book at `path`, from its start until they leave it."""

    def __init__(self, path: Path) -> None:
        if path.is_dir() or content_extension(path) not in (EXTENSION, None):
            raise KifumillError(
                f'selfplay.opening_order = "likely" follows the moves of a {EXTENSION} book, and '
                f'{path} is none: give one, or set the order to "random"'
            )
        self._book = BookLookup(path)
        # Most lines share their first moves, which then cost next to nothing.
        self._choices = lru_cache(_REMEMBERED_POSITIONS)(self._look_up)
        self._starts = [START_SFEN] if self._choices(START_SFEN)[0] else self._earliest_positions()

    def draw(self, chance: float, max_plies: int) -> Opening:
        """The line that `chance` seeds, which leaves half of a game's `max_plies` to be played.

        It stops short of a repetition, and of a move that ends the game.
        """
        draws, moves = random.Random(chance), list[int]()
        start = sfen = draws.choice(self._starts)
        passed = {position_key(start)}
        while len(moves) < max_plies // 2:
            codes, weights = self._choices(sfen)
            if not codes:
                break
            (code,) = draws.choices(codes, weights)
            sfen = _after(sfen, code)
            if not sfen or (key := position_key(sfen)) in passed:
                break
            passed.add(key)
            moves.append(code)
        return Opening(start, tuple(moves))

    def sample(self, count: int, seed: int, max_plies: int) -> list[Opening]:
        """Up to `count` lines that end in different positions, as a match needs."""
        draws, lines, misses = random.Random(seed), dict[str, Opening](), 0
        while len(lines) < count and misses < _MOST_MISSES:
            line = self.draw(draws.random(), max_plies)
            end = position_key(reduce(_after, line.moves, line.sfen))
            misses = misses + 1 if end in lines else 0
            lines.setdefault(end, line)
        if len(lines) < count:
            message = "%s has only %d likely lines, so more pairs of games than that repeat them"
            log.warning(message, self._book.path, len(lines))
        return list(lines.values())

    def _look_up(self, sfen: str) -> tuple[list[int], list[float]]:
        moves = self._book.moves(Position(sfen))
        return [move.code for move in moves], likelihoods(moves)

    def _earliest_positions(self) -> list[str]:
        """The positions with moves that have the lowest move number."""
        path, lowest, starts = self._book.path, 0, list[str]()
        for entry in read_book(path, ProgressLines(f"reading {path}")):
            if not (isinstance(entry, BookEntry) and entry.moves):
                continue
            ply = max(entry.ply, 1)
            if (not starts or ply <= lowest) and _is_playable(sfen := f"{entry.sfen} {ply}"):
                if ply != lowest:
                    lowest, starts = ply, []
                starts.append(sfen)
        if not starts:
            raise KifumillError(
                f'{path} has no moves to follow: set selfplay.opening_order = "random"'
            )
        log.info(
            "%s lacks the usual start, so its lines begin at its %d positions of move %d",
            *(path, len(starts), lowest),
        )
        return starts


@lru_cache(_REMEMBERED_POSITIONS)
def _after(sfen: str, code: int) -> str:
    """The SFEN after a legal move. Empty if that ends the game."""
    position = Position(sfen)
    position.push_code(code)
    return "" if position.outcome() else position.sfen()


def _is_playable(sfen: str) -> bool:
    try:
        return not Position(sfen).outcome()
    except KifumillError:
        return False
