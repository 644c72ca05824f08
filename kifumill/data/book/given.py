"""Taking in the book of `--from`, with all that is needed to write every line of it back."""

import hashlib
import logging
from array import array
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kifumill.data.book.graph import (
    IMPOSSIBLE,
    UNPLAYABLE,
    UNSCORED,
    BookGraph,
    Indices,
    legal_codes,
)
from kifumill.data.stamps import shown
from kifumill_core.formats.books.book_moves import BookEntry, read_book
from kifumill_core.formats.books.book_text import MISSING, MoveColumns
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.records.values import MATE
from kifumill_core.shogi.board import BOARD, NO_MOVE
from kifumill_core.shogi.packing import read_board
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress

_BLOCK = 4096
_NAMED_ENTRIES = 10

log = logging.getLogger(__name__)


def _no_moves() -> MoveColumns:
    codes, numbers = np.zeros(0, np.uint16), np.zeros(0, np.int64)
    return MoveColumns(codes, codes, numbers, numbers, numbers, {})


@dataclass
class Given:
    """What the graph does not hold of the given book. Without one, it is all empty."""

    moves: MoveColumns = field(default_factory=_no_moves)
    """As the book had them, in step with the graph's first moves."""
    comments: dict[int, str] = field(default_factory=dict)
    """By entry."""
    impossible: dict[int, str] = field(default_factory=dict)
    """By entry: the text of each SFEN that is no position, without its move number."""


def take_in(path: Path, graph: BookGraph, on_progress: OnProgress = no_progress) -> Given:
    """Fill an empty graph. Raises KifumillError for a line that could not be written back."""
    reader = _Reader(shown(path))
    for found in read_book(path, on_progress):
        if isinstance(found, Fault):
            raise KifumillError(f"{found.place}: {found.cause}: mend the line, or put # before it")
        reader.add(found)
    if not reader.plies:
        raise KifumillError(
            f"{shown(path)} holds no position: give a .db book, or leave out --from"
        )
    given, parents = reader.enter(graph)
    parents, given.moves = _merged(parents, given.moves)
    scores = given.moves.scores
    # YaneuraOu's tools mark a move that has no score by one that is beyond any mate.
    is_scored = (scores >= -MATE) & (scores <= MATE)
    graph.add_moves(parents, given.moves.codes, np.where(is_scored, scores, UNSCORED))
    graph.given_entries = len(graph.entries)
    _mark_unplayable(graph)
    remarks = {
        "entries that repeat a position, and are merged": len(reader.plies) - len(graph.entries),
        "entries that are no position, and are only copied": len(given.impossible),
        "moves that cannot be played, and are only copied": np.sum(
            graph.moves["child"] == UNPLAYABLE
        ),
    }
    for words, number in remarks.items():
        if number:
            log.warning("%s: %s: %s", shown(path), words, f"{number:,}")
    return given


class _Reader:
    """Gathers entries in compact columns, by their number in the file."""

    def __init__(self, label: str) -> None:
        self._label, self._boards = label, bytearray()
        self.plies, self._sizes = array("i"), array("i")
        self._codes, self._numbers = array("H"), array("q")
        self._comments: dict[int, str] = {}
        self._move_comments: dict[int, str] = {}
        self._impossible: dict[int, str] = {}

    def add(self, entry: BookEntry) -> None:
        self._boards += self._board_of(entry)
        if entry.comment:
            self._comments[len(self.plies)] = entry.comment
        self.plies.append(entry.ply)
        self._sizes.append(len(entry.moves))
        for code, ponder, *numbers, comment in entry.moves:
            if comment:
                self._move_comments[len(self._codes) // 2] = comment
            self._codes.extend((code, ponder))
            self._numbers.extend([MISSING if each is None else each for each in numbers])

    def _board_of(self, entry: BookEntry) -> bytes:
        try:
            return read_board(entry.sfen)[0].tobytes()
        except KifumillError as error:
            self._impossible[len(self.plies)] = entry.sfen
            if len(self._impossible) <= _NAMED_ENTRIES:
                log.warning("%s, line %d: %s", self._label, entry.line, error)
            name = hashlib.shake_128(entry.sfen.encode()).digest(BOARD.itemsize - 1)
            return name + bytes([IMPOSSIBLE])

    def enter(self, graph: BookGraph) -> tuple[Given, NDArray[np.int32]]:
        """Add the entries. Gives the rest, and the parents of its moves."""
        plies = np.array(self.plies)
        found = graph.add_entries(np.frombuffer(self._boards, BOARD), plies)
        self._boards = bytearray()
        np.minimum.at(graph.entries["ply"], found, plies)
        codes = np.frombuffer(self._codes, np.uint16).reshape(-1, 2).T
        scores, depths, counts = np.frombuffer(self._numbers, np.int64).reshape(-1, 3).T
        given = Given(
            MoveColumns(codes[0], codes[1], scores, depths, counts, self._move_comments),
            _joined(self._comments, found),
            {int(found[number]): sfen for number, sfen in self._impossible.items()},
        )
        self._codes, self._numbers = array("H"), array("q")
        return given, np.repeat(found.astype(np.int32), self._sizes)


def _joined(comments: dict[int, str], new_keys: Indices) -> dict[int, str]:
    joined: dict[int, str] = {}
    for key, comment in comments.items():
        earlier = joined.get(int(new_keys[key]), comment)
        joined[int(new_keys[key])] = comment if earlier == comment else f"{earlier}\n{comment}"
    return joined


def _merged(
    parents: NDArray[np.int32], moves: MoveColumns
) -> tuple[NDArray[np.int32], MoveColumns]:
    """With each entry's moves together, and each move once.

    A move that comes again adds its count, as in YaneuraOu, and fills the fields that were empty.
    """
    names = parents.astype(np.int64) << 16 | moves.codes
    if np.all(parents[1:] >= parents[:-1]) and np.all(np.diff(np.sort(names))):
        return parents, moves
    _, firsts, groups = np.unique(names, return_index=True, return_inverse=True)
    originals = firsts[groups]
    for row in np.flatnonzero(originals != np.arange(len(names))).tolist():
        _absorb(moves, originals[row], row)
    kept = firsts[np.lexsort((firsts, parents[firsts]))]
    new_rows = np.zeros(len(names), np.int64)
    new_rows[kept] = np.arange(len(kept))
    codes, ponders = moves.codes[kept], moves.ponders[kept]
    scores, depths, counts = moves.scores[kept], moves.depths[kept], moves.counts[kept]
    comments = _joined(moves.comments, new_rows[originals])
    return parents[kept], MoveColumns(codes, ponders, scores, depths, counts, comments)


def _absorb(moves: MoveColumns, original: int, repeat: int) -> None:
    if moves.ponders[original] == NO_MOVE:
        moves.ponders[original] = moves.ponders[repeat]
    if MISSING not in moves.counts[[original, repeat]]:
        moves.counts[original] += moves.counts[repeat]
    for column in (moves.scores, moves.depths, moves.counts):
        if column[original] == MISSING:
            column[original] = column[repeat]


def _mark_unplayable(graph: BookGraph) -> None:
    """The moves must lie in the order of their entries."""
    firsts = range(0, len(graph.entries) + _BLOCK, _BLOCK)
    bounds = np.searchsorted(graph.moves["parent"], firsts)
    for first, (start, end) in zip(firsts, pairwise(bounds), strict=False):
        moves = graph.moves[start:end]
        legal = legal_codes(graph.entries["board"][first : first + _BLOCK])
        is_legal = (legal[moves["parent"] - first] == moves["code"][:, None]).any(axis=1)
        moves["child"][~is_legal | (moves["code"] == NO_MOVE)] = UNPLAYABLE
