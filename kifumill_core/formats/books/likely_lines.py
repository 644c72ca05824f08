"""Drawing lines from a `.db` book, each as often as play by the book would follow it."""

import logging
import random
from array import array
from collections.abc import Sequence
from functools import lru_cache, reduce
from pathlib import Path

import numpy as np

from kifumill_core.formats.books.book_moves import (
    EXTENSION,
    BookEntry,
    BookMove,
    position_key,
    read_book,
)
from kifumill_core.formats.books.first_positions import first_positions, keys_along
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
        self._starts = [START_SFEN] if self._choices(START_SFEN)[0] else _own_starts(path)
        self._has_warned = False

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
        if len(lines) < count and not self._has_warned:
            self._has_warned = True
            message = "%s has only %d likely lines, so more pairs of games than that repeat them"
            log.warning(message, self._book.path, len(lines))
        return list(lines.values())

    def _look_up(self, sfen: str) -> tuple[list[int], list[float]]:
        moves = self._book.moves(Position(sfen))
        return [move.code for move in moves], likelihoods(moves)


def _own_starts(path: Path) -> list[str]:
    """The SFENs of the `first_positions` among those that have a legal move in the book."""
    sfens, plies = list[str](), array("q")
    keys, parents, targets = array("q"), array("q"), array("q")
    for entry in read_book(path, ProgressLines(f"reading {path}")):
        if isinstance(entry, BookEntry) and (found := _keys_of(entry)):
            sfens.append(f"{entry.sfen} {max(entry.ply, 1)}")
            plies.append(entry.ply)
            keys.append(found[0])
            parents.extend([len(sfens) - 1] * len(found[1:]))
            targets.extend(found[1:])
    if not sfens:
        raise KifumillError(f'{path} has no moves to follow: set selfplay.opening_order = "random"')
    # Of a position that comes twice, the entry with the lowest move number stands for both.
    order = np.lexsort((plies, keys))
    known, firsts, groups = np.unique(np.array(keys)[order], return_index=True, return_inverse=True)
    entries, wanted = order[firsts], np.array(targets)
    wanted[~np.isin(wanted, known)] ^= 1
    stays = np.isin(wanted, known)
    before = groups[np.argsort(order)][np.array(parents)[stays]]
    after = known.searchsorted(wanted[stays])
    starts = first_positions(np.array(plies)[entries], np.ones(len(known), bool), before, after)
    log.info("%s lacks the usual start, so its lines begin at %d positions", path, len(starts))
    return [sfens[entry] for entry in np.sort(entries[starts])]


def _keys_of(entry: BookEntry) -> list[int]:
    """Its own key, and the key after each legal move. Empty if it has no such move."""
    try:
        position = Position(f"{entry.sfen} 1")
    except KifumillError:
        return []
    codes = {move.code for move in entry.moves}.intersection(position.legal_codes())
    return keys_along(position, list(codes)) if codes else []


@lru_cache(_REMEMBERED_POSITIONS)
def _after(sfen: str, code: int) -> str:
    """The SFEN after a legal move. Empty if that ends the game."""
    position = Position(sfen)
    position.push_code(code)
    return "" if position.outcome() else position.sfen()
