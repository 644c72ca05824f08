"""The positions from which a book's lines start."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from kifumill.data.book.graph import IMPOSSIBLE, BookGraph, Indices
from kifumill.data.stamps import shown
from kifumill_core.formats.books.first_positions import first_positions
from kifumill_core.formats.books.openings import OpeningBook
from kifumill_core.shogi.board import BOARD
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.packing import Boards, read_board
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError

MOST_OPENINGS = 1_000_000


class Openings(NamedTuple):
    """The positions of `--openings`, after their moves."""

    boards: Boards
    plies: list[int]
    id: str
    """The same for the same positions, wherever their file lies."""


def read_openings(path: Path) -> Openings:
    book, boards, plies = OpeningBook(path), bytearray(), []
    if len(book) > MOST_OPENINGS:
        raise KifumillError(
            f"{shown(path)} has {len(book):,} positions, and a book grows from at most "
            f"{MOST_OPENINGS:,}: give fewer, or give a book as --from"
        )
    for opening in filter(None, map(book.get, range(len(book)))):
        position = Position(opening.sfen)
        for code in opening.moves:
            position.push_code(code)
        boards += position.boards.tobytes()
        plies.append(position.setup().move_number)
    book.log_skipped()
    return Openings(np.frombuffer(boards, BOARD), plies, book.id)


def add_roots(graph: BookGraph, openings: Openings | None) -> Indices:
    """The openings, or else the start position. A given book without that has its own roots."""
    if openings:
        return graph.add_entries(openings.boards, openings.plies)
    start, entries = read_board(START_SFEN)[0], graph.entries
    is_possible = entries["board"]["turn"] != IMPOSSIBLE
    if not is_possible.any() or (entries["board"] == start).any():
        return graph.add_entries(start, 1)
    graph.link()
    inner = graph.moves[graph.moves["child"] >= 0]
    return first_positions(entries["ply"], is_possible, inner["parent"], inner["child"])
