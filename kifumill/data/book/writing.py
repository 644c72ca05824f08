"""A book's text: its entries sorted as YaneuraOu needs them, with their scores backed up."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kifumill.data.book.given import Given
from kifumill.data.book.graph import UNPLAYABLE, UNSCORED, BookGraph, Entries, Indices
from kifumill.data.book.minimax import back_up, best_lines
from kifumill_core.formats.books.book_moves import HEADER
from kifumill_core.formats.books.book_text import MoveColumns, format_entries
from kifumill_core.formats.books.likely_lines import HALVING_LOSS
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.shogi.pieces import ENEMY, WHITE
from kifumill_core.shogi.sfen import format_sfens
from kifumill_core.system.progress import OnProgress, no_progress

SEARCH_DEPTH = 16
"""The depth of a move that only a search has scored. YaneuraOu by default ignores any less."""
BEST_COUNT = 1000
_BLOCK = 8192


class BookText:
    """The graph must not change while this is in use."""

    def __init__(self, graph: BookGraph, given: Given) -> None:
        graph.link()
        _lower_move_numbers(graph)
        self._graph, self._given = graph, given
        solution = back_up(graph.entries, graph.moves)
        self.scores = solution.scores
        """By entry, as in a `Solution`."""
        self._lengths, self._best_moves = best_lines(solution)
        self._is_written = np.arange(len(graph.entries)) < graph.given_entries
        self._is_written[graph.moves["parent"][graph.moves["code"] != NO_MOVE]] = True
        self.positions = int(self._is_written.sum())

    def main_line(self, entry: int) -> list[int]:
        """The codes of best play, until it leaves the book, repeats or swaps the colours."""
        codes, seen, turns = [], set(), self._graph.entries["board"]["turn"]
        while entry >= 0 and entry not in seen and self.scores[entry] != UNSCORED:
            seen.add(entry)
            _, child, _, code = self._graph.moves[self._best_moves[entry]].tolist()
            codes += [code] if code else []
            entry = child if child >= 0 and turns[child] != turns[entry] else -1
        return codes

    def blocks(self, on_progress: OnProgress = no_progress) -> Iterator[bytes]:
        """The whole file, a piece at a time."""
        sfens = self._sfens()
        order = sorted(np.flatnonzero(self._is_written).tolist(), key=sfens.__getitem__)
        yield f"{HEADER}\n".encode()
        for first in range(0, len(order), _BLOCK):
            on_progress(first, len(order))
            entries = order[first : first + _BLOCK]
            sizes, moves = self._moves_of(np.array(entries))
            comments = _picked(self._given.comments, entries)
            yield format_entries([sfens[entry] for entry in entries], sizes, moves, comments)

    def _sfens(self) -> list[str]:
        entries, sfens = self._graph.entries, []
        for first in range(0, len(entries), _BLOCK):
            sfens += _spell(entries[first : first + _BLOCK])
        for entry, text in self._given.impossible.items():
            sfens[entry] = f"{text} {entries['ply'][entry]}"
        return sfens

    def _moves_of(self, entries: Indices) -> tuple[list[int], MoveColumns]:
        """How many moves each entry has, and those moves, each entry's best first."""
        graph = self._graph
        firsts = graph.entries["first"][entries]
        sizes = graph.entries["end"][entries] - firsts
        owners = np.repeat(np.arange(len(entries)), sizes)
        indices = np.arange(len(owners)) + (firsts - sizes.cumsum() + sizes)[owners]
        # A given entry whose game is over has a move that only carries its score.
        is_real = (graph.moves["code"][indices] != NO_MOVE) | (indices < len(self._given.moves[0]))
        owners, indices = owners[is_real], indices[is_real]
        scores, lengths = self._outlook(indices)
        order = np.lexsort((lengths, -scores, owners))
        columns = self._columns(indices[order], scores[order], lengths[order])
        return np.bincount(owners, minlength=len(entries)).tolist(), columns

    def _outlook(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each move's score, and how many plies of the book follow it."""
        moves = self._graph.moves[indices]
        children = np.maximum(moves["child"], 0)
        is_backed_up = (moves["child"] >= 0) & (self.scores[children] != UNSCORED)
        own = np.where(moves["child"] == UNPLAYABLE, UNSCORED, moves["score"])
        scores = np.where(is_backed_up, -self.scores[children], own)
        lengths = np.where(is_backed_up, self._lengths[children], 0)
        return scores.astype(np.int64), lengths.astype(np.int64)

    def _columns(self, indices: Indices, scores: Indices, lengths: Indices) -> MoveColumns:
        """A given move keeps its fields, but for a score that is backed up and that one's depth."""
        moves, given = self._graph.moves[indices], self._given.moves
        losses = np.maximum(self.scores[moves["parent"]] - scores, 0)
        counts = np.rint(BEST_COUNT * 0.5 ** (losses / HALVING_LOSS)).astype(np.int64)
        depths, ponders = SEARCH_DEPTH + lengths, np.zeros(len(moves), np.uint16)
        linked = np.flatnonzero(lengths)
        ponders[linked] = self._replies(moves["parent"][linked], moves["child"][linked])

        rows = np.flatnonzero(indices < len(given.codes))
        old, is_leaf = indices[rows], lengths[rows] == 0
        ponders[rows], counts[rows] = given.ponders[old], given.counts[old]
        scores[rows] = np.where(is_leaf, given.scores[old], scores[rows])
        deeper = np.maximum(given.depths[old], depths[rows])
        depths[rows] = np.where(is_leaf, given.depths[old], deeper)
        comments = _picked(given.comments, indices.tolist())
        return MoveColumns(moves["code"], ponders, scores, depths, counts, comments)

    def _replies(self, parents: Indices, children: Indices) -> NDArray[np.uint16]:
        """The children's best moves. One that has the colours swapped gives none."""
        turns = self._graph.entries["board"]["turn"]
        codes = self._graph.moves["code"][self._best_moves[children]]
        return np.where(turns[parents] == turns[children], np.uint16(NO_MOVE), codes)


def _picked(comments: dict[int, str], keys: list[int]) -> dict[int, str]:
    """By place in `keys`."""
    if not comments:
        return {}
    return {place: comments[key] for place, key in enumerate(keys) if key in comments}


def _spell(entries: Entries) -> list[str]:
    """The SFENs. A board is seen by its side to move, so White's are turned round."""
    boards = entries["board"]
    squares, turns = boards["squares"].copy(), boards["turn"]
    hands, is_white = np.stack([boards["hand"], boards["enemy_hand"]], axis=1), turns == WHITE
    turned = squares[is_white, ::-1]
    squares[is_white] = np.where(turned, turned ^ ENEMY, 0)
    hands[is_white] = hands[is_white, ::-1]
    return format_sfens(squares, hands, turns, entries["ply"].tolist())


def _lower_move_numbers(graph: BookGraph) -> None:
    """A position that lines of several lengths reach gets the move number of the shortest."""
    plies, inner = graph.entries["ply"], graph.moves[graph.moves["child"] >= graph.given_entries]
    inner = inner[plies[inner["parent"]] > 0]
    while len(shorter := inner[plies[inner["parent"]] + 1 < plies[inner["child"]]]):
        np.minimum.at(plies, shorter["child"], plies[shorter["parent"]] + 1)
