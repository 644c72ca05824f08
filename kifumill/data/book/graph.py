"""A book in memory: its positions, each once, and the moves that lead from one to another.

A position is known by its board, hands and turn. A *leaf* is a move to a position that the book
does not have. Scores are in centipawns: a move's is for the side that plays it.
"""

from typing import Annotated, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kifumill_core.jit import inline, kernel
from kifumill_core.jit.records import Bool, Int16, Int32, Int64, UInt16, record_dtype
from kifumill_core.shogi.board import BOARD, NO_MOVE, Board, board_key, new_board, oriented, play
from kifumill_core.shogi.board_state import new_board_state, set_state
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.moves import MoveList, list_moves
from kifumill_core.shogi.packing import Boards

LEAF, UNPLAYABLE = -1, -2
"""As a move's `child`. The second is for a given book's move that is illegal, or `none`."""
UNSCORED = -32768
IMPOSSIBLE = 2
"""As a board's `turn`: a given book's entry that is no position. Its other bytes only name it."""

Indices = NDArray[np.int64]


class Entry(Protocol):
    """A position of the book."""

    board: Annotated[Board, BOARD]
    key: Int64
    ply: Int32  # its move number, or 0 in a book that does not count moves
    first: Int32  # its moves are those from `first` up to `end`
    end: Int32
    in_check: Bool
    is_open: Bool  # it has no moves, and no search for them has begun


class Move(Protocol):
    """A move of the book. An entry whose game is over has one, `NO_MOVE`, with its score."""

    parent: Int32
    child: Int32  # an entry, LEAF or UNPLAYABLE
    score: Int16  # from the parent's search or the given book, before any backing up. Or UNSCORED
    code: UInt16  # Apery's, in real coordinates


ENTRY, MOVE = record_dtype(Entry), record_dtype(Move)
Entries = NDArray[Any]
Moves = NDArray[Any]


@inline
def _place_of(key: int, entries: Entries, table: NDArray[np.int32]) -> int:
    """Where the table has the entry with this key, or else the free place for it."""
    place = key & len(table) - 1
    while table[place] != LEAF and entries[table[place]].key != key:
        place = place + 1 & len(table) - 1
    return place


@kernel
def _enter(entries: Entries, table: NDArray[np.int32], size: int, found: Indices) -> int:
    """Take in the newcomers that follow the first `size` entries. Gives the new size.

    `found` gets each one's index, which for a position that is already there is the old one.
    """
    position, first = new_board_state(), size
    for row in range(len(found)):
        entry = entries[first + row]
        entry.key = board_key(entry.board)
        place = _place_of(entry.key, entries, table)
        if table[place] == LEAF:
            if entry.board.turn != IMPOSSIBLE:
                set_state(entry.board, position)
                entry.in_check = bool(position.checkers)
            entries[size], table[place] = entry, size
            size += 1
        found[row] = table[place]
    return size


@kernel
def _link(entries: Entries, table: NDArray[np.int32], moves: Moves, given: int) -> None:
    after = new_board()
    for index in range(len(moves)):
        move = moves[index]
        if move.child != LEAF or move.code == NO_MOVE:
            continue
        board = entries[move.parent].board
        play(board, oriented(move.code, board.turn), after)
        move.child = table[_place_of(board_key(after), entries, table)]
        if move.child == LEAF and given:
            after.turn ^= 1
            flipped = table[_place_of(board_key(after), entries, table)]
            move.child = flipped if flipped < given else LEAF


@kernel
def _play_each(boards: Boards, codes: MoveList) -> None:
    for row in range(len(boards)):
        play(boards[row], oriented(codes[row], boards[row].turn), boards[row])


@kernel
def _list_each(boards: Boards, codes: MoveList) -> int:
    position, most = new_board_state(), 0
    for row in range(len(boards)):
        if boards[row].turn != IMPOSSIBLE:
            set_state(boards[row], position)
            count = list_moves(position, codes[row])
            for column in range(codes.shape[1]):
                code = oriented(codes[row, column], boards[row].turn)
                codes[row, column] = code if column < count else NO_MOVE
            most = max(most, count)
    return most


def legal_codes(boards: Boards) -> MoveList:
    """(n, the most that any has): each board's legal moves in real coordinates, and then zeros."""
    codes = np.zeros((len(boards), MAX_MOVES), np.uint16)
    return codes[:, : _list_each(np.ascontiguousarray(boards), codes)]


class BookGraph:
    """Entries and moves are only ever added, so their indices last. For one thread."""

    def __init__(self) -> None:
        self._entries, self._moves = np.zeros(0, ENTRY), np.zeros(0, MOVE)
        self._table = np.full(1, LEAF, np.int32)
        self.entries, self.moves = self._entries, self._moves
        """The parts in use. These views are replaced whenever something is added."""
        self.given_entries = 0
        """So many of the first entries are from a given book.

        Many books hold a position for one colour only, and YaneuraOu turns the board round to find
        it for the other. So a move also leads to a given entry that has the colours swapped.
        """

    def add_entries(self, boards: Boards, plies: ArrayLike) -> Indices:
        """Gives the index of each. A position that the book has already stays as it is."""
        size, end = len(self.entries), len(self.entries) + len(boards)
        self._entries = _with_room(self._entries, size, end)
        if 2 * end > len(self._table):
            self._table = np.full(1 << (3 * end).bit_length(), LEAF, np.int32)
            _enter(self._entries, self._table, 0, np.empty(size, np.int64))
        newcomers, found = self._entries[size:end], np.empty(len(boards), np.int64)
        newcomers[:] = np.zeros(1, ENTRY)
        newcomers["board"], newcomers["ply"], newcomers["is_open"] = boards, plies, True
        self.entries = self._entries[: _enter(self._entries, self._table, size, found)]
        return found

    def add_moves(self, parents: NDArray[np.integer], codes: MoveList, scores: ArrayLike) -> None:
        """All the moves of some entries that have none yet, with each entry's together.

        They are leaves until `link` is called, and by then must be legal or marked UNPLAYABLE.
        """
        size, end = len(self.moves), len(self.moves) + len(codes)
        self._moves = _with_room(self._moves, size, end)
        self.moves, new = self._moves[:end], self._moves[size:end]
        new["parent"], new["child"], new["code"], new["score"] = parents, LEAF, codes, scores
        owners, firsts, counts = np.unique(parents, return_index=True, return_counts=True)
        self.entries["first"][owners] = size + firsts
        self.entries["end"][owners] = size + firsts + counts
        self.entries["is_open"][owners] = False

    def link(self) -> None:
        """Lead every leaf whose position the book now has to that entry."""
        _link(self.entries, self._table, self.moves, self.given_entries)

    def after(self, leaves: Indices) -> tuple[Boards, NDArray[np.int32]]:
        """The boards that these moves lead to, and their move numbers."""
        moves = self.moves[leaves]
        boards, plies = self.entries["board"][moves["parent"]], self.entries["ply"][moves["parent"]]
        _play_each(boards, moves["code"].copy())
        return boards, plies + (plies > 0)


def _with_room(array: NDArray[Any], used: int, needed: int) -> NDArray[Any]:
    if needed <= len(array):
        return array
    larger = np.zeros(needed + needed // 2, array.dtype)
    larger[:used] = array[:used]
    return larger
