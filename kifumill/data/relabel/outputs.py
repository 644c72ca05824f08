"""An output file on disk: its pieces while it is made, and its mark once it is finished.

    DIR/NAME                          appears only when it is whole
    DIR/.relabel/NAME/mark.json       what it was made from
    DIR/.relabel/NAME/DIGEST/         the work so far under one input and recipe
        N.json, N.lock                how far piece N has come, and who is at it
        N.data                        its records

Where each record gives a fixed number of bytes, all the pieces write into their own stretches of
0.data, which then becomes the output. Otherwise the pieces are joined. Any process on any node may
finish an output.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from kifumill.data.relabel.recipe import Recipe
from kifumill.data.stamps import Origin, Stamp
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.formats.teacher.scale_marks import MARK_FORMAT, mark_path
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.system.versioned_json import read_stored

SIDE_FILE_ENDING = ".scores.i16"
SCORE_BYTES = 2


class Counts(msgspec.Struct):
    """What became of a file's records, or of a piece's."""

    positions: int = 0
    """Sound positions that were written."""
    mates_kept: int = 0
    bad_records: int = 0
    unread_bytes: int = 0
    """Of a file of games, after damage that hides where its games start."""
    moves_supplied: int = 0
    without_moves: int = 0
    """Positions that hcpe3 cannot hold, because their game is over."""
    handicaps: int = 0
    """Records that are left out of a new hcpe3 file, because they abort dlshogi's loader."""
    leaves: int = 0
    """Positions that were replaced by, or scored as, a leaf other than themselves."""
    leaf_mates: int = 0
    """Positions that stay and score as mates, because their leaf is a mate."""
    leaf_searches_cut: int = 0
    children: int = 0
    """Those of `positions` that `--expand` added."""
    children_left_out: int = 0
    """They have no legal move, or an entered king for which the model is not trusted."""
    entering_kings_kept: int = 0
    unscored: int = 0
    """Positions that stay as they were, because the engine gave them no score."""

    @classmethod
    def sum(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


class Stretch(msgspec.Struct, frozen=True):
    """So many bytes of a file, and their CRC-32 if it is known."""

    size: int
    checksum: int | None


class MadePiece(msgspec.Struct):
    """What one piece of a finished output read and wrote."""

    source: Stretch
    output: Stretch
    counts: Counts


class Mark(msgspec.Struct):
    """Says that `output` was made from `source` by `recipe`.

    Marks that release 0.2 wrote have no `origin` and no `pieces`.
    """

    format: int
    source: Stamp
    recipe: Recipe
    output: Stamp
    counts: Counts
    origin: Origin | None = None
    pieces: list[MadePiece] = []


class PieceProgress(msgspec.Struct):
    """How far a piece has come. Its first `written` bytes are safely on disk.

    Those that release 0.2 wrote have no `origin` and no checksums.
    """

    format: int = MARK_FORMAT
    read: int = 0
    """Bytes of the piece's input, after any decompression."""
    records: int = 0
    written: int = 0
    done: bool = False
    counts: Counts = msgspec.field(default_factory=Counts)
    origin: Origin | None = None
    source_checksum: int | None = None
    """Of all the piece's input on disk."""
    output_checksum: int | None = None
    """Of what is written."""


class Output(msgspec.Struct, frozen=True):
    """One input and what is made of it. Paths are bytes, so that any name can go to a child."""

    source_name: bytes
    folder_name: bytes
    name: bytes
    """Relative to the folder."""
    member: int
    """The input's place in its archive, from 0. Any other file is its own only member."""
    label: str
    """The input, for messages."""
    extension: str
    """That of the input's format."""
    origin: Origin
    """The input, as it was when the job began."""
    recipe: Recipe
    piece_bytes: int
    """Of input. 0 if the file is one piece."""

    @property
    def source(self) -> Path:
        return Path(os.fsdecode(self.source_name))

    @property
    def source_format(self) -> TeacherFormat:
        return FORMATS[self.extension]

    @property
    def format(self) -> TeacherFormat:
        return FORMATS[".hcpe3"] if self.recipe.writes_policy else self.source_format

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(self.folder_name))

    @property
    def path(self) -> Path:
        return self.folder / os.fsdecode(self.name)

    @property
    def mark_path(self) -> Path:
        return mark_path(self.folder, os.fsdecode(self.name))

    @property
    def work(self) -> Path:
        """The folder of its pieces."""
        identity = msgspec.json.encode((self.origin.stamp, self.recipe, self.piece_bytes))
        return self.mark_path.with_name(hashlib.sha256(identity).hexdigest()[:16])

    def other_work(self) -> list[Path]:
        """The folders of pieces for the same name under another input or recipe."""
        folders = self.mark_path.parent.glob("[0-9a-f]" * 16)
        return [folder for folder in folders if folder != self.work]

    def pieces(self) -> list["Piece"]:
        count = -(-self.origin.stamp.size // self.piece_bytes) if self.piece_bytes else 1
        return [Piece(self, number) for number in range(max(1, count))]


def read_mark(path: Path) -> Mark | None:
    return read_stored(path, Mark, MARK_FORMAT)


def read_progress(path: Path) -> PieceProgress | None:
    return read_stored(path, PieceProgress, MARK_FORMAT)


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
        rest = self.output.origin.stamp.size - self.start
        return min(rest, self.output.piece_bytes or rest)

    @property
    def data(self) -> Path:
        """The file that it writes, from `data_start` on."""
        output = self.output
        return self.file(".data") if output.recipe.joins_pieces else output.work / "0.data"

    @property
    def data_start(self) -> int:
        recipe = self.output.recipe
        if recipe.writes_side_file:
            return self.start // self.output.source_format.record_bytes * SCORE_BYTES
        return 0 if recipe.joins_pieces else self.start

    def file(self, suffix: str) -> Path:
        return self.output.work / f"{self.number}{suffix}"

    def saved_progress(self) -> PieceProgress | None:
        return read_progress(self.file(".json"))

    def progress(self) -> PieceProgress:
        """As last saved."""
        return self.saved_progress() or PieceProgress()

    def holds(self, progress: PieceProgress) -> bool:
        """Whether the records that `progress` speaks of are still there."""
        end = self.data_start + progress.written if progress.written else 0
        return self.data.exists() and Stamp.of(self.data).size >= end
