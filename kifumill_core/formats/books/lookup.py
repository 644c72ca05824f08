"""Finding a position's moves in a `.db` book of any size, sorted or not.

Opening the book makes one compiled pass over its bytes, which notes where each position lies. An
entry is read, and checked by the rules, only when it is asked for.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.books.book_moves import (
    BookEntry,
    BookMove,
    book_entries,
    book_members,
    position_key,
)
from kifumill_core.formats.books.indexing import NAMED_FAULTS
from kifumill_core.formats.books.roots import RandomAccessFile
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.formats.text.kifu import NO_MOVE, Fault, plain
from kifumill_core.jit import inline, kernel
from kifumill_core.jit.hashing import mix
from kifumill_core.shogi.notation import DROP, PROMOTES, START_SFEN, move_to_usi
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import LONGEST_LINE, decode_lines, open_input

Bytes = NDArray[np.uint8]
Numbers = NDArray[np.int64]

_BLOCK_BYTES = 1 << 22
_LONGEST_ENTRY = 1 << 22
"""In bytes. What follows so many is not read. The moves of any position take under a hundredth."""
_BYTE_ORDER_MARK = "\ufeff".encode()
_TAB, _LINE_FEED, _RETURN, _SPACE, _HASH, _SLASH, _TILDE = b"\t\n\r #/~"
_NOT_PLAIN = -1

log = logging.getLogger(__name__)


class BookLookup:
    """The book at `path`. `warn` is told of its first bad lines and moves, as they are met.

    Move numbers do not matter, and a position is also found with the colours swapped, since some
    books hold each position only with Black to move.
    """

    def __init__(self, path: Path, warn: Callable[[str], None] = log.warning) -> None:
        self.path, self._warn, self._faults = path, warn, set[str]()
        index = None if is_packed(path) else _index(path)
        if index is None:
            with tempfile.NamedTemporaryFile(prefix="kifumill-") as copy:
                copy.writelines(_plain_lines(path))
                copy.flush()
                index, self._file = _index(Path(copy.name)), RandomAccessFile(Path(copy.name))
        else:
            self._file = RandomAccessFile(path)
        if index is None or not len(index[0]):
            raise KifumillError(f"{path} has no sfen line: give a book in YaneuraOu's .db format")
        hashes, self._starts = index
        self._entries = np.argsort(hashes, kind="stable")
        """The entries' numbers in the file, in step with the sorted `_hashes`."""
        self._hashes = hashes[self._entries]

    def __len__(self) -> int:
        return len(self._entries)

    def moves(self, position: Position) -> list[BookMove]:
        """The legal moves that the book has for the position, in its order."""
        sfen = position.sfen()
        moves = self._listed(sfen) or list(map(_turned_move, self._listed(_turned(sfen))))
        legal = position.legal_codes()
        for move in moves:
            if move.code not in legal:
                self._note(f"{move_to_usi(move.code)} is illegal in {position_key(sfen)}")
        return [move for move in moves if move.code in legal]

    def _listed(self, sfen: str) -> list[BookMove]:
        """Of a position that comes twice, the entry with the same move number is preferred."""
        key, ply = position_key(sfen), int(sfen.split()[3])
        entries = [each for each in self._entries_like(sfen) if each.sfen == key and each.moves]
        entries.sort(key=lambda entry: entry.ply != ply)
        return [move for move in entries[0].moves if move.code != NO_MOVE] if entries else []

    def _entries_like(self, sfen: str) -> Iterator[BookEntry]:
        """Those with the same board. Their sides and hands may differ."""
        wanted = _board_hash(sfen.encode())
        assert wanted is not None
        first, end = self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")
        for number in self._entries[first:end].tolist():
            start, stop = self._starts[number : number + 2].tolist()
            lines = self._file.read(start, min(stop - start, _LONGEST_ENTRY)).splitlines()
            if _board_hash(lines[0]) != wanted:
                raise KifumillError(f"{self.path} was rewritten while in use: start again")
            for found in book_entries(line.decode(errors="replace") for line in lines):
                if isinstance(found, Fault):
                    self._note(f"at {position_key(sfen)}, {found.cause}")
                else:
                    yield found

    def _note(self, fault: str) -> None:
        if fault not in self._faults and len(self._faults) < NAMED_FAULTS:
            self._faults.add(fault)
            more = ". Further faults are not named" if len(self._faults) == NAMED_FAULTS else ""
            self._warn(f"{self.path}: {fault}; left out{more}")


def _turned(sfen: str) -> str:
    """The same position from the other side of the board, with the colours swapped."""
    board, turn, hands, number = sfen.split()
    squares = board.replace("+", " +").split()  # reversed, a promoted piece would end in its +
    board = "".join(
        part[:1:-1] + part[:2] if part[0] == "+" else part[::-1] for part in reversed(squares)
    )
    return f"{board.swapcase()} {'w' if turn == 'b' else 'b'} {hands.swapcase()} {number}"


def _turned_move(move: BookMove) -> BookMove:
    return move._replace(code=_turned_code(move.code), ponder=_turned_code(move.ponder))


def _turned_code(code: int) -> int:
    if code == NO_MOVE:
        return code
    target, origin = code & 127, code >> 7 & 127
    return (80 - target) | (origin if origin > DROP else 80 - origin) << 7 | code & PROMOTES


def _plain_lines(path: Path) -> Iterator[bytes]:
    """Of a book that is packed, or is not written in ASCII."""
    for member in book_members(path):
        for line in decode_lines(member.stream, member.label):
            is_plain = line.isascii() and line.isprintable()
            text = line if is_plain else " ".join(plain(line).split())
            yield text.encode("unicode_escape") + b"\n"


def _index(path: Path) -> tuple[Numbers, Numbers] | None:
    """The (n,) hashes of the boards, and the (n + 1,) bounds of their entries in the file.

    None if the file has anything but printable ASCII outside its comments.
    """
    hashes, starts = [np.zeros(0, np.int64)], []
    with open_input(path) as file:
        file.seek(len(_BYTE_ORDER_MARK) if file.peek().startswith(_BYTE_ORDER_MARK) else 0)
        while block := file.read(_BLOCK_BYTES) + file.readline(LONGEST_LINE):
            is_whole = block.endswith(b"\n") or not file.peek()
            if not is_whole or (found := _scan(block)) is None:
                return None
            hashes.append(found[0])
            starts.append(found[1] + file.tell() - len(block))
        starts.append(np.array([file.seek(0, os.SEEK_END)]))
    return np.concatenate(hashes), np.concatenate(starts)


def _scan(lines: bytes) -> tuple[Numbers, Numbers] | None:
    hashes, starts = np.empty((2, len(lines) // 2 + 1), np.int64)
    count = _find_positions(np.frombuffer(lines, np.uint8), hashes, starts)
    return None if count == _NOT_PLAIN else (hashes[:count].copy(), starts[:count])


def _board_hash(line: bytes) -> int | None:
    found = _scan(line)
    return int(found[0][0]) if found and len(found[0]) else None


@kernel
def _find_positions(text: Bytes, hashes: Numbers, starts: Numbers) -> int:
    """Note each line that has a word with a slash, which is a board. Gives how many there are."""
    count, at = 0, 0
    while at < len(text):
        start, slash = at, -1
        while at < len(text) and not _ends_line(text[at]) and not _begins_comment(text, at):
            if text[at] > _TILDE or (text[at] < _SPACE and text[at] != _TAB):
                return _NOT_PLAIN
            if text[at] == _SLASH:
                slash = at
            at += 1
        if slash >= 0:
            hashes[count], starts[count] = _hash_word(text, start, slash, at), start
            count += 1
        while at < len(text) and not _ends_line(text[at]):
            at += 1
        at += 1
    return count


@inline
def _ends_line(byte: int) -> bool:
    return byte in (_LINE_FEED, _RETURN)


@inline
def _begins_comment(text: Bytes, at: int) -> bool:
    if text[at] == _SLASH:
        return at + 1 < len(text) and text[at + 1] == _SLASH
    return bool(text[at] == _HASH)


@inline
def _hash_word(text: Bytes, start: int, inside: int, end: int) -> int:
    """Of the word that holds the byte `inside`, on the line from `start` to `end`."""
    at, hashed = inside, 0
    while at > start and text[at - 1] > _SPACE:
        at -= 1
    while at < end and text[at] > _SPACE:
        hashed = mix(hashed, np.int64(text[at]))
        at += 1
    return hashed


def compile_kernels() -> None:
    _board_hash(START_SFEN.encode())
