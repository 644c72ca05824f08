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
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import ImportedGame
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.files import TeacherMember, teacher_members
from kifumill_core.formats.teacher.game_files import GameBlock, GameFormat, walk_games
from kifumill_core.formats.teacher.hcpe3 import HCPE3_FORMAT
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
from kifumill_core.replay.game_moves import BLACK_RESULTS
from kifumill_core.replay.plain_games import plain_games
from kifumill_core.replay.samples import Samples, as_samples, concatenate, take, unroll_games
from kifumill_core.replay.unrolling import POSITION, Unrolled, unroll
from kifumill_core.shogi.board import copy_board, oriented
from kifumill_core.shogi.encoding import label_of
from kifumill_core.system.errors import KifumillError

BLOCK_RECORDS = 64
_TRIAL_BLOCKS = TRIAL_RECORDS // BLOCK_RECORDS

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

    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        """The samples of these blocks, in their order. Only whole games can look ahead."""
        return self.read_by_block(blocks, value_horizon, both_values=False)[0]

    @abstractmethod
    def read_by_block(
        self, blocks: NDArray[np.int64], value_horizon: float, both_values: bool
    ) -> tuple[Samples, NDArray[np.int64]]:
        """`read`, and the number of each sample's block. `both_values` is as in `as_samples`."""

    @abstractmethod
    def read_numbered(self, blocks: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        """`read`, and each sample's move number. A record that has none counts from 1."""

    def fingerprint(self) -> str:
        """A hash of its first block, which a file keeps when it is moved or grows at its end."""
        return hashlib.blake2b(self._first_block(), digest_size=8).hexdigest()

    @abstractmethod
    def _first_block(self) -> bytes: ...

    def report_faults(self) -> None:
        """Warn of the records that have been left out, if there are new ones."""
        if self.faults > self._reported:
            self._reported = self.faults
            log.warning(
                "%s: %s of the %s records read are illegal or unreadable, and were left out",
                *(self.label, f"{self.faults:,}", f"{self.records_read:,}"),
            )

    def _read_spans(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> bytes:
        """Their bytes, joined. Spans that follow each other are read at once."""
        apart = np.ones(len(starts) + 1, np.bool_)
        apart[1:-1] = starts[1:] != ends[:-1]
        starts, ends = starts[apart[:-1]], ends[apart[1:]]
        sizes, offsets = (ends - starts).tolist(), (starts + self._content.start).tolist()
        with self._content.open() as file:
            data = b"".join(map(partial(os.pread, file.fileno()), sizes, offsets))
        if len(data) != sum(sizes):
            raise KifumillError(f"{self.label} has shrunk since it was opened: start again")
        return data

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
        return self._format.whole_records(self._read_spans(starts * size, ends * size))

    def read_by_block(
        self, blocks: NDArray[np.int64], value_horizon: float, both_values: bool
    ) -> tuple[Samples, NDArray[np.int64]]:
        checked = self._check(self._records(blocks))
        owners = blocks.repeat(np.minimum(BLOCK_RECORDS, self.plies - blocks * BLOCK_RECORDS))
        samples = as_samples(_single_positions(checked), both_values)
        return samples, owners[checked.verdicts <= MATES]

    def read_numbered(self, blocks: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        checked = self._check(records := self._records(blocks))
        numbers = np.full(len(records), self._format.move_numbers(records), np.int64)
        return as_samples(_single_positions(checked)), numbers[checked.verdicts <= MATES]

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

    def read_by_block(
        self, blocks: NDArray[np.int64], value_horizon: float, both_values: bool
    ) -> tuple[Samples, NDArray[np.int64]]:
        samples, plies = self._samples(block := self._block(blocks), value_horizon, both_values)
        return samples, blocks.repeat(block.plies)[plies]

    def read_numbered(self, blocks: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        samples, plies = self._samples(block := self._block(blocks), 0, both_values=False)
        shifts = self._format.first_move_numbers(block) - (block.plies.cumsum() - block.plies)
        return samples, plies + shifts.repeat(block.plies)[plies]

    def _samples(
        self, block: GameBlock, value_horizon: float, both_values: bool
    ) -> tuple[Samples, NDArray[np.int64]]:
        """Also gives the place of each sample among all the plies of the block."""
        self.records_read += len(block.plies)
        parts, places, plain = [], [], np.zeros(len(block.plies), np.bool_)
        if self._format is HCPE3_FORMAT:
            moves = plain_games(block, self._scale, self._played_moves)
            parts.append(as_samples(unroll(moves, value_horizon), both_values))
            places.append(np.flatnonzero(moves.full_search & moves.wanted.repeat(block.plies)))
            if (plain := moves.wanted).all():
                return parts[0], places[0]
        others = self._examined(block, np.flatnonzero(~plain))
        parts.append(as_samples(unroll_games(list(others.values()), value_horizon), both_values))
        firsts = block.plies.cumsum() - block.plies
        places += [firsts[at] + np.flatnonzero(game.full_search) for at, game in others.items()]
        plies = np.concatenate([np.zeros(0, np.int64), *places])
        return take(concatenate(parts), order := plies.argsort()), plies[order]

    def _first_block(self) -> bytes:
        return self._read_spans(self._bounds[:1], self._bounds[1:2])

    def _block(self, blocks: NDArray[np.int64]) -> GameBlock:
        data = self._read_spans(self._bounds[blocks], self._bounds[blocks + 1])
        ends, places, _ = walk_games(self._format.walk, array := np.frombuffer(data, np.uint8))
        if len(ends) != len(blocks) + 1 or ends[-1, 0] != len(data):
            raise KifumillError(f"{self.label} has changed since it was opened: start again")
        return GameBlock(array, ends[:, 0], ends[1:, 1] - ends[:-1, 1], places)

    def _examined(self, block: GameBlock, indices: NDArray[np.int64]) -> dict[int, Game]:
        """Those of these games of the block that can be learned from, by their indices."""
        games = {}
        for index in indices.tolist():
            data = block.data[block.bounds[index] : block.bounds[index + 1]].tobytes()
            for found in self._format.examine(data, "", self._scale):
                if isinstance(found, ImportedGame):
                    game = found.game()
                    games[index] = _without_targets(game) if self._played_moves else game
        self.faults += len(indices) - len(games)
        return games


def _without_targets(game: Game) -> Game:
    nothing = np.zeros(0, np.uint16)
    offsets = np.zeros_like(game.policy_offsets)
    return replace(game, policy_offsets=offsets, policy_codes=nothing, policy_weights=nothing)


def _single_positions(checked: Checked) -> Unrolled:
    """Of the sound records. One that has no move gets a policy weight of 0."""
    sound = np.flatnonzero(checked.verdicts <= MATES)
    rows, values = len(sound), checked.values[sound]
    positions, policy = np.zeros(rows, POSITION), np.zeros((rows, 2), np.uint16)
    _fill_rows(checked.boards, checked.moves, sound, positions, policy)
    black_results = BLACK_RESULTS[checked.winners[sound]]
    results = np.where(positions["board"]["turn"], 1 - black_results, black_results)
    leads = np.full((rows, len(LEAD_PLIES)), NO_LEAD, np.int8)
    return Unrolled(positions, results, values, values, leads, np.ones(rows, np.uint16), policy)


@kernel
def _fill_rows(boards: Any, moves: Any, records: Any, positions: Any, policy: Any) -> None:
    """Give each row the board and the move of its record."""
    for row, record in enumerate(records):
        copy_board(boards[record], positions[row].board)
        if moves[record]:
            label = label_of(oriented(signed(moves[record]), boards[record].turn))
            policy[row, 0], policy[row, 1] = label, 1


def compile_kernels() -> None:
    """Fill the kernel cache for learning from games and from files."""
    take(as_samples(unroll_games([], 0)), np.zeros(0, np.int64))
    _single_positions(PSV_FORMAT.check(PSV_FORMAT.whole_records(b""), PSV_FORMAT.scale))
    ends, places, _ = walk_games(HCPE3_FORMAT.walk, nothing := np.frombuffer(b"", np.uint8))
    plain_games(GameBlock(nothing, ends[:, 0], np.diff(ends[:, 1]), places), 1.0, False)
