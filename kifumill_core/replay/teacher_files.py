"""Teacher files as samples, read in any order and with no import.

A file is a row of numbered blocks: 64 records each, or one game each where a record is a game.
Every record is checked by the rules as it is read, and one that fails is counted and left out.
Reading in any order needs plain bytes, so packed files are first unpacked into a temporary file.
"""

import hashlib
import logging
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import ImportedGame
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.files import TeacherMember, teacher_members
from kifumill_core.formats.teacher.game_files import GameFormat
from kifumill_core.formats.teacher.positions import PSV_FORMAT
from kifumill_core.formats.teacher.records import (
    DUAL_LABEL,
    TRIAL_RECORDS,
    Checked,
    PositionFormat,
    Records,
    require_mostly_legal,
)
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.teacher.screening import MATES
from kifumill_core.formats.teacher.table import LABELLED_FORMATS
from kifumill_core.jit import kernel, signed
from kifumill_core.network.encoded import LEAD_PLIES, NO_LEAD
from kifumill_core.records.game import Game
from kifumill_core.replay.samples import Samples, as_samples, game_samples
from kifumill_core.replay.unrolling import Unrolled
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.encoding import label_of
from kifumill_core.shogi.leaves import HISTORY_PLIES
from kifumill_core.shogi.packing import read_board
from kifumill_core.system.errors import KifumillError

BLOCK_RECORDS = 64
_TRIAL_BLOCKS = TRIAL_RECORDS // BLOCK_RECORDS
_BLACK_RESULTS = np.array([0.5, 1, 0], np.float32)

log = logging.getLogger(__name__)


class _Content(NamedTuple):
    """Where the plain bytes of a teacher file lie."""

    file: "Path | _Unpacked"
    start: int
    size: int

    def open(self) -> BinaryIO:
        """A new handle. That of an unpacked file shares its position with the others."""
        if isinstance(self.file, Path):
            return self.file.open("rb")
        return open(self.file.descriptor, "rb", closefd=False)


class _Unpacked:
    """One nameless file in TMPDIR for the content of any number of packed files."""

    @cached_property
    def descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            weakref.finalize(self, os.close, descriptor := os.dup(file.fileno()))
        return descriptor

    def add(self, found: TeacherMember) -> _Content:
        try:
            with open(self.descriptor, "ab", closefd=False) as file:
                start = file.tell()
                file.writelines(found.blocks())
                return _Content(self, start, file.tell() - start)
        except OSError as error:
            raise KifumillError(
                f"cannot unpack {found.member.label} into {tempfile.gettempdir()} "
                f"({error.strerror}): set TMPDIR to a disk with room, or unpack it yourself"
            ) from None


class TeacherFile(ABC):
    """One thread at a time reads it. It keeps no file open for itself, so there may be many."""

    blocks: int
    plies: int
    """About how many positions it has."""

    def __init__(self, label: str, content: _Content, scale: float) -> None:
        self.label, self._content, self._scale = label, content, scale
        self.records_read = self.faults = self._reported = 0

    @abstractmethod
    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        """The samples of these blocks, in their order. Only whole games can look ahead."""

    @abstractmethod
    def read_numbered(self, blocks: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        """`read`, and each sample's move number. A record that has none counts from 1."""

    def fingerprint(self) -> str:
        """A hash of its first block, which a file keeps when it is moved or grows at its end."""
        return hashlib.blake2b(self._first_block(), digest_size=8).hexdigest()

    @abstractmethod
    def _first_block(self) -> bytes: ...

    def read_twice(
        self, blocks: NDArray[np.int64], value_horizon: float
    ) -> tuple[Samples, Samples]:
        """`read` with no horizon and with one, for the price of once."""
        return (samples := self.read(blocks)), samples

    def report_faults(self) -> None:
        """Warn of the records that have been left out, if there are new ones."""
        if self.faults > self._reported:
            self._reported = self.faults
            log.warning(
                "%s: %s of the %s records read are illegal or unreadable, and were left out",
                *(self.label, f"{self.faults:,}", f"{self.records_read:,}"),
            )

    def _read_spans(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[bytes]:
        with self._content.open() as file:
            spans = zip(
                (ends - starts).tolist(), (starts + self._content.start).tolist(), strict=True
            )
            parts = [os.pread(file.fileno(), size, offset) for size, offset in spans]
        if sum(map(len, parts)) != (ends - starts).sum():
            raise KifumillError(f"{self.label} has shrunk since it was opened: start again")
        return parts

    def _warn_of_tail(self, whole: int) -> None:
        if 0 < whole < self._content.size:
            log.warning(
                "%s is cut short or damaged: its last %s bytes are left out",
                *(self.label, f"{self._content.size - whole:,}"),
            )


def open_teacher_files(
    paths: Iterable[Path], scale: float | None = None, played_moves: bool = False
) -> list[TeacherFile]:
    """One for each file, and for each teacher file in an archive. Refuses any that is misnamed.

    `scale` turns scores into chances. None stands for that of each file's mark or format. With
    `played_moves`, hcpe3's visit counts are ignored.
    """
    files, unpacked = list[TeacherFile](), _Unpacked()
    for path in paths:
        for found in teacher_members(path, LABELLED_FORMATS):
            content = unpacked.add(found) if is_packed(path) else _Content(path, 0, found.size())
            known, label = found.format, found.member.label
            common = label, content, scale or marked_scale(path) or known.scale
            if isinstance(known, PositionFormat):
                files.append(_Records(*common, known))
            elif isinstance(known, GameFormat):
                files.append(_Games(*common, known, played_moves))
            if not (file := files[-1]).plies:
                raise KifumillError(f"{label} holds no position: check that it is the right file")
            file.read(np.arange(min(file.blocks, _TRIAL_BLOCKS)))
            require_mostly_legal(label, file.faults, file.records_read)
            file.records_read = file.faults = 0
    return files


class _Records(TeacherFile):
    def __init__(self, label: str, content: _Content, scale: float, known: PositionFormat) -> None:
        super().__init__(label, content, scale)
        self._format, self.plies = known, content.size // known.record_bytes
        self.blocks = -(-self.plies // BLOCK_RECORDS)
        self._warn_of_tail(self.plies * known.record_bytes)
        first = self._records(np.arange(min(self.blocks, _TRIAL_BLOCKS)))
        self._dual_label = known.is_dual_label(first)
        if self._dual_label:
            log.warning("%s: %s", label, DUAL_LABEL)

    def _records(self, blocks: NDArray[np.int64]) -> Records:
        starts, size = blocks * BLOCK_RECORDS, self._format.record_bytes
        ends = np.minimum(starts + BLOCK_RECORDS, self.plies)
        return self._format.whole_records(b"".join(self._read_spans(starts * size, ends * size)))

    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        return _single_positions(self._check(self._records(blocks)))

    def read_numbered(self, blocks: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        checked = self._check(records := self._records(blocks))
        numbers = np.full(len(records), self._format.move_numbers(records), np.int64)
        return _single_positions(checked), numbers[checked.verdicts <= MATES]

    def _check(self, records: Records) -> Checked:
        checked = self._format.check(records, self._scale, self._dual_label)
        self.records_read += len(records)
        self.faults += int(np.count_nonzero(checked.verdicts > MATES))
        return checked

    def _first_block(self) -> bytes:
        """Only its positions, which a relabelled copy shares."""
        return self._records(np.arange(1))["position"].tobytes()


class _Games(TeacherFile):
    """Nothing marks where a game starts, so opening one reads through it, and keeps each end."""

    def __init__(
        self, label: str, content: _Content, scale: float, known: GameFormat, played_moves: bool
    ) -> None:
        super().__init__(label, content, scale)
        self._format, self._played_moves, self.plies = known, played_moves, 0
        ends = [np.zeros(1, np.int64)]
        with content.open() as file:  # an unpacked content is still the last in its file
            file.seek(content.start)
            for block in known.blocks(file, enough=1 << 16):
                if not isinstance(block, Remainder):
                    ends.append(ends[-1][-1] + block.bounds[1:])
                    self.plies += len(block.places)
        self._bounds = np.concatenate(ends)
        self.blocks = len(self._bounds) - 1
        self._warn_of_tail(int(self._bounds[-1]))

    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        return game_samples(self._games(blocks), value_horizon)

    def read_numbered(self, blocks: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        games = self._games(blocks)
        numbers = [read_board(g.start_sfen)[1] + np.flatnonzero(g.full_search) for g in games]
        return game_samples(games), np.concatenate([np.zeros(0, np.int64), *numbers])

    def read_twice(
        self, blocks: NDArray[np.int64], value_horizon: float
    ) -> tuple[Samples, Samples]:
        games = self._games(blocks)
        return game_samples(games), game_samples(games, value_horizon)

    def _first_block(self) -> bytes:
        return self._read_spans(self._bounds[:1], self._bounds[1:2])[0]

    def _games(self, blocks: NDArray[np.int64]) -> list[Game]:
        games = [
            found.game()
            for data in self._read_spans(self._bounds[blocks], self._bounds[blocks + 1])
            for found in self._format.examine(data, "", self._scale)
            if isinstance(found, ImportedGame)
        ]
        self.records_read += len(blocks)
        self.faults += len(blocks) - len(games)
        return list(map(_without_targets, games)) if self._played_moves else games


def _without_targets(game: Game) -> Game:
    nothing = np.zeros(0, np.uint16)
    offsets = np.zeros_like(game.policy_offsets)
    return replace(game, policy_offsets=offsets, policy_codes=nothing, policy_weights=nothing)


def _single_positions(checked: Checked) -> Samples:
    """Of the sound records. One that has no move gets a policy weight of 0."""
    sound = np.flatnonzero(checked.verdicts <= MATES)
    boards, values = checked.boards.take(sound), checked.values[sound]
    rows, black_results = len(sound), _BLACK_RESULTS[checked.winners[sound]]
    _label_moves(boards, checked.moves[sound], policy := np.zeros((rows, 2), np.uint16))
    results = np.where(boards["turn"], 1 - black_results, black_results)
    histories, counts = np.zeros((rows, HISTORY_PLIES), np.uint16), np.ones(rows, np.uint16)
    leads = np.full((rows, len(LEAD_PLIES)), NO_LEAD, np.int8)
    return as_samples(Unrolled(boards, histories, results, values, leads, counts, policy))


@kernel
def _label_moves(boards: Any, moves: Any, policy: Any) -> None:
    for row in range(len(boards)):
        if moves[row]:
            label = label_of(oriented(signed(moves[row]), boards[row].turn))
            policy[row, 0], policy[row, 1] = label, 1


def compile_kernels() -> None:
    """Fill the kernel cache for learning from games and from files."""
    game_samples([])
    _single_positions(PSV_FORMAT.check(PSV_FORMAT.whole_records(b""), PSV_FORMAT.scale))
