"""Growing a book in rounds: choose many positions, search them, and add their moves.

Two rounds are under way at a time, so the devices have work while the next is chosen. A round is
chosen from all but the one before it, whichever answers have come since. The same command
therefore gives the same book, also after a kill.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from generator.labelling.move_values import Answers, Questions
from kifumill.data.book.devices import Devices
from kifumill.data.book.frontier import choose_next
from kifumill.data.book.graph import BookGraph, Indices
from kifumill.data.book.state import Searches, record_layout
from kifumill_core.config.play import SearchSettings
from kifumill_core.formats.scores import CERTAIN, to_scores
from kifumill_core.shogi.board import BOARD, NO_MOVE
from kifumill_core.system.progress import OnProgress

_LEAST_ROUND = 24
_YOUNG_SHARE = 8
"""A round adds at most one in so many, or a small book would be all breadth and no depth."""
_SEARCHES_A_SLOT = 2
"""In a round. Searches differ in length, and the next round must outlast this one's slowest."""


@dataclass
class _Round:
    entries: Indices
    searches: Searches
    first_number: int
    """Of its questions, which are numbered in a row."""
    unanswered: int = 0
    is_stored: bool = False


def _count_positions(searches: Searches) -> int:
    return int(np.count_nonzero(searches["codes"][:, 0]))


class Growth:
    """Adds searched positions to a graph, along the lines from `roots`."""

    def __init__(
        self, graph: BookGraph, roots: Indices, search: SearchSettings, score_scale: float
    ) -> None:
        self._graph, self._roots, self._search, self._scale = graph, roots, search, score_scale
        self._layout = record_layout(search.considered_moves)
        self._older = _Round(np.zeros(0, np.int64), np.zeros(0, self._layout), 0)
        self._asked = self._rounds = 0
        self.positions = 0
        """How many searches have given the book a position. One whose game is over gives none."""

    def resume(self, stored: Iterable[Searches]) -> None:
        """Take in earlier searches. Their last round is under way again, with all its answers."""
        last = self._older.searches
        for block in stored:
            searches = np.concatenate([last, block])
            self._rounds = int(searches["round"].max(initial=self._rounds))
            is_last = searches["round"] == self._rounds
            self._add(self._reopened(searches[~is_last]))
            last = searches[is_last]
        self._older = self._reopened(last)

    def _reopened(self, searches: Searches) -> _Round:
        entries = self._graph.add_entries(searches["board"], searches["ply"])
        self._graph.entries["is_open"][entries] = False
        self._asked += len(entries)
        self.positions += _count_positions(searches)
        return _Round(entries, searches, self._asked - len(entries), is_stored=True)

    def run(
        self,
        positions: int,
        devices: Devices,
        searches_at_once: int,
        store: Callable[[Searches], None],
        stop: threading.Event,
        show: OnProgress,
    ) -> None:
        """Go on until there are so many `positions`, no line is left, or `stop` is set."""
        while not stop.is_set():
            older = self._older
            wanted = positions - self.positions - (0 if older.is_stored else len(older.entries))
            newer = self._begin(min(wanted, self._round_size(searches_at_once)), devices)
            if not len(older.entries) and not len(newer.entries):
                return
            while older.unanswered:
                if (answers := devices.answers(stop)) is None:
                    return
                self._note(answers, older if answers.first < newer.first_number else newer)
            if len(older.entries) and not older.is_stored:
                store(older.searches)
                self.positions += _count_positions(older.searches)
            show(self.positions, positions)
            self._add(older)
            self._older = newer

    def settle(self) -> None:
        """Add the round that is left over, if it is stored. The graph then has all that is."""
        if self._older.is_stored:
            self._add(self._older)

    def _round_size(self, searches_at_once: int) -> int:
        """Choosing takes time in proportion to the book, so a large book has larger rounds."""
        worth_choosing = len(self._graph.entries) // self._search.simulations
        size = max(_SEARCHES_A_SLOT * searches_at_once, worth_choosing)
        return min(size, max(_LEAST_ROUND, self._asked // _YOUNG_SHARE))

    def _begin(self, size: int, devices: Devices) -> _Round:
        entries = np.zeros(0, np.int64)
        if size > 0:
            entries = choose_next(self._graph, self._roots, size)
        chosen, searches = self._graph.entries[entries], np.zeros(len(entries), self._layout)
        self._rounds += len(entries) > 0
        searches["board"], searches["ply"] = chosen["board"], chosen["ply"]
        searches["round"] = self._rounds
        first, self._asked = self._asked, self._asked + len(entries)
        boards = chosen["board"].copy().view(np.uint8).reshape(-1, BOARD.itemsize)
        move_numbers = np.maximum(chosen["ply"], 1).astype(np.int64)
        devices.ask(Questions(first, boards, move_numbers))
        return _Round(entries, searches, first, len(entries))

    def _note(self, answers: Answers, asked: _Round) -> None:
        scores = to_scores(answers.values, self._scale)
        # A move that the search visited less may look better by chance than the one that it chose.
        scores[:, 1:] = np.minimum(scores[:, 1:], np.maximum(scores[:, :1] - 1, -CERTAIN))
        start = answers.first - asked.first_number
        searches = asked.searches[start : start + len(scores)]
        searches["codes"], searches["scores"] = answers.codes, scores
        asked.unanswered -= len(scores)

    def _add(self, done: _Round) -> None:
        codes, scores = done.searches["codes"], done.searches["scores"]
        is_kept = codes != NO_MOVE
        is_kept[:, 0] = True
        parents = np.repeat(done.entries, is_kept.sum(axis=1))
        self._graph.add_moves(parents, codes[is_kept], scores[is_kept])
