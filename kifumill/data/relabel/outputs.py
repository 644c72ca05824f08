"""An output file on disk: its pieces while it is made, and its mark once it is finished.

    DIR/NAME                          appears only when it is whole
    DIR/.relabel/NAME/mark.json       what it was made from
    DIR/.relabel/NAME/DIGEST/         the work so far under one input and recipe
        N.json, N.lock                how far piece N has come, and who is at it
        N.data                        its records

Where a record keeps its size, all the pieces write into their own stretches of 0.data, which then
becomes the output. Otherwise the pieces are joined. Any process on any node may finish an output.
"""

import hashlib
import logging
import os
import shutil
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from kifumill.data.relabel.recipe import Recipe
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked, sync_folder, try_lock
from kifumill_core.system.text import as_text
from kifumill_core.system.versioned_json import read_stored, write_stored

MARK_FORMAT = 1
STATE_FOLDER = ".relabel"

log = logging.getLogger(__name__)


class Counts(msgspec.Struct):
    """What became of a file's records, or of a piece's."""

    positions: int = 0
    """Sound positions that were written."""
    mates_kept: int = 0
    bad_records: int = 0
    unread_bytes: int = 0
    """Of an hcpe3 file, after damage that hides where its games start."""
    moves_supplied: int = 0
    without_moves: int = 0
    """Positions that hcpe3 cannot hold, because their game is over."""

    @classmethod
    def sum(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


class Stamp(msgspec.Struct, frozen=True):
    """What tells one state of a file from another."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:  # opening makes NFS ask the server
            status = os.fstat(file.fileno())
        return cls(status.st_size, status.st_mtime_ns)


class Mark(msgspec.Struct):
    """Says that `output` was made from `source` by `recipe`."""

    format: int
    source: Stamp
    recipe: Recipe
    output: Stamp
    counts: Counts


class Progress(msgspec.Struct):
    """How far a piece has come. Its first `written` bytes are safely on disk."""

    format: int = MARK_FORMAT
    read: int = 0
    """Bytes of the piece's input, after any decompression."""
    records: int = 0
    written: int = 0
    done: bool = False
    counts: Counts = msgspec.field(default_factory=Counts)


class Output(msgspec.Struct, frozen=True):
    """One input and what is made of it. Paths are bytes, so that any name can go to a child."""

    source_name: bytes
    folder_name: bytes
    name: bytes
    """Relative to the folder."""
    extension: str
    """That of the input's format."""
    stamp: Stamp
    """The input's."""
    recipe: Recipe
    piece_bytes: int
    """Of input. 0 if the file is one piece."""

    @property
    def source(self) -> Path:
        return Path(os.fsdecode(self.source_name))

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.folder_name), os.fsdecode(self.name))

    @property
    def _state(self) -> Path:
        return Path(os.fsdecode(self.folder_name), STATE_FOLDER, os.fsdecode(self.name))

    @property
    def work(self) -> Path:
        """The folder of its pieces."""
        identity = msgspec.json.encode((self.stamp, self.recipe, self.piece_bytes))
        return self._state / hashlib.sha256(identity).hexdigest()[:16]

    def pieces(self) -> list["Piece"]:
        count = -(-self.stamp.size // self.piece_bytes) if self.piece_bytes else 1
        return [Piece(self, number) for number in range(max(1, count))]

    def _mark(self) -> Mark | None:
        return read_stored(self._state / "mark.json", Mark, MARK_FORMAT)

    def finished_counts(self) -> Counts | None:
        """None unless the file is there, made from this input by this recipe, and untouched."""
        mark = self._mark()
        if mark and (mark.source, mark.recipe) == (self.stamp, self.recipe) and self.path.exists():
            return mark.counts if mark.output == Stamp.of(self.path) else None
        return None

    def prepare(self) -> None:
        """Make the folder for the pieces, and clear away work under another input or recipe."""
        if self.path.is_dir():
            raise KifumillError(f"{as_text(str(self.path))} is a folder: give another --out")
        for other in self._state.glob("*/"):
            if other.is_dir() and other != self.work:
                if any(map(is_locked, other.glob("*.lock"))):
                    raise KifumillError(
                        f"another relabel is writing {as_text(str(self.path))} with other settings:"
                        " stop it, or give another --out"
                    )
                log.warning("%s starts afresh: its input, model or settings changed", self.path)
                shutil.rmtree(other, ignore_errors=True)
        self.work.mkdir(parents=True, exist_ok=True)
        for piece in self.pieces():
            if (saved := piece.saved_progress()) and not piece.holds(saved):
                piece.file(".json").unlink(missing_ok=True)

    def finish(self) -> None:
        """Give the output its name and its mark, if all its pieces are done."""
        try:
            if lock := try_lock(self.work / "finish.lock"):
                with lock:
                    self._finish()
        except FileNotFoundError:
            if self.finished_counts() is None:  # or another process has just done it
                raise

    def _finish(self) -> None:
        pieces, counts = self.pieces(), []
        for piece in reversed(pieces):
            if not (progress := piece.progress()).done:
                return
            counts.append(progress.counts)
        whole = pieces[0].data
        if pieces[-1].data != whole:
            whole = _join([piece.data for piece in pieces], self.work / socket.gethostname())
        mark = Mark(MARK_FORMAT, self.stamp, self.recipe, Stamp.of(whole), Counts.sum(counts))
        write_stored(self._state / "mark.json", mark)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        whole.replace(self.path)
        sync_folder(self.path.parent)
        self.clear_work()

    def clear_work(self) -> None:
        """For a finished output."""
        shutil.rmtree(self.work, ignore_errors=True)


def _join(parts: list[Path], whole: Path) -> Path:
    with whole.open("wb") as target:
        for part in parts:
            with part.open("rb") as source:
                shutil.copyfileobj(source, target, 1 << 20)
        target.flush()
        os.fsync(target.fileno())
    return whole


class Piece(NamedTuple):
    """A stretch of an input, which one process relabels from start to end."""

    output: Output
    number: int

    @property
    def start(self) -> int:
        """In the input."""
        return self.number * self.output.piece_bytes

    @property
    def size(self) -> int:
        """Of its input on disk."""
        rest = self.output.stamp.size - self.start
        return min(rest, self.output.piece_bytes or rest)

    @property
    def data(self) -> Path:
        """The file that it writes, from `data_start` on."""
        return (
            self.file(".data") if self.output.recipe.writes_policy else self.output.work / "0.data"
        )

    @property
    def data_start(self) -> int:
        return 0 if self.output.recipe.writes_policy else self.start

    def file(self, suffix: str) -> Path:
        return self.output.work / f"{self.number}{suffix}"

    def saved_progress(self) -> Progress | None:
        return read_stored(self.file(".json"), Progress, MARK_FORMAT)

    def progress(self) -> Progress:
        """As last saved."""
        return self.saved_progress() or Progress()

    def holds(self, progress: Progress) -> bool:
        """Whether the records that `progress` speaks of are still there."""
        end = self.data_start + progress.written if progress.written else 0
        return self.data.exists() and Stamp.of(self.data).size >= end
