"""hcpe, PSV and hcpe3 files as samples, read in any order and with no import.

A file is a row of numbered blocks: 64 records each, or in hcpe3 one game each. Every record is
checked by the rules as it is read, and one that fails is counted and left out.
"""

import hashlib
import logging
import mmap
import os
import stat
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import ImportedGame
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.hcpe3 import HCPE3, game_ends
from kifumill_core.formats.teacher.positions import (
    DUAL_LABEL,
    HCPE,
    PSV,
    LegalRecords,
    Records,
    is_dual_label,
    legal_records,
    without_moves,
)
from kifumill_core.formats.teacher.scale_marks import scale_of
from kifumill_core.jit import kernel, signed
from kifumill_core.network.encoded import LEAD_PLIES, NO_LEAD
from kifumill_core.records.game import Game
from kifumill_core.replay.samples import Samples, as_samples, game_samples
from kifumill_core.replay.unrolling import Unrolled
from kifumill_core.shogi.board import BOARD, oriented, turn_round
from kifumill_core.shogi.encoding import label_of
from kifumill_core.shogi.leaves import HISTORY_PLIES
from kifumill_core.system.errors import KifumillError

BLOCK_RECORDS = 64
_LAYOUTS = {".hcpe": HCPE, ".psv": PSV, ".bin": PSV}
_TRIAL_BLOCKS = 16
_POSITION_BYTES = 32
"""A record of hcpe or PSV begins with its packed position."""
_BLACK_RESULTS = np.array([0.5, 1, 0], np.float32)

log = logging.getLogger(__name__)


class TeacherFile(ABC):
    """One thread at a time reads it. It keeps no file open, so there may be thousands."""

    blocks: int
    plies: int
    """About how many positions it has."""

    def __init__(self, path: Path, scale: float) -> None:
        self.path, self._scale = path, scale
        self.records_read = self.faults = self._reported = 0

    @abstractmethod
    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        """The samples of these blocks, in their order. Only whole games can look ahead."""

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
                *(self.path, f"{self.faults:,}", f"{self.records_read:,}"),
            )

    def _read_spans(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[bytes]:
        with self.path.open("rb", buffering=0) as file:
            spans = zip(starts.tolist(), ends.tolist(), strict=True)
            parts = [os.pread(file.fileno(), end - start, start) for start, end in spans]
        if sum(map(len, parts)) != (ends - starts).sum():
            raise KifumillError(f"{self.path} has shrunk since it was opened: start again")
        return parts

    def _warn_of_tail(self, size: int, whole: int) -> None:
        if 0 < whole < size:
            log.warning(
                "%s is cut short or damaged: its last %s bytes are left out",
                *(self.path, f"{size - whole:,}"),
            )


def open_teacher_file(
    path: Path, scale: float | None = None, played_moves: bool = False
) -> TeacherFile:
    """Raises KifumillError unless the file is of the format that its extension names.

    `scale` turns scores into chances. None stands for that of the file's mark or format. With
    `played_moves`, hcpe3's visit counts are ignored.
    """
    extension = path.suffix.lower()
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KifumillError(f"{path}: {cause}: give an hcpe, hcpe3 or PSV file") from None
    if not stat.S_ISREG(status.st_mode) or extension not in (*_LAYOUTS, ".hcpe3"):
        raise KifumillError(
            f"{path} is not a plain .hcpe, .hcpe3, .psv or .bin file: unpack it if it is "
            "compressed, or bring it into a run with `kifumill import`"
        )
    scale = scale_of(path, scale)
    file: TeacherFile
    if extension == ".hcpe3":
        file = _Games(path, scale, status.st_size, played_moves)
    else:
        file = _Records(path, scale, status.st_size, _LAYOUTS[extension])
    file.read(np.arange(min(file.blocks, _TRIAL_BLOCKS)))
    if not file.plies or 2 * file.faults > file.records_read:
        raise KifumillError(
            f"{path} does not begin with legal {extension} records: check its extension, and that "
            "its moves are not in an older encoding"
        )
    file.records_read = file.faults = 0
    return file


class _Records(TeacherFile):
    def __init__(self, path: Path, scale: float, size: int, layout: np.dtype[Any]) -> None:
        super().__init__(path, scale)
        self._layout, self.plies = layout, size // layout.itemsize
        self.blocks = -(-self.plies // BLOCK_RECORDS)
        self._warn_of_tail(size, self.plies * layout.itemsize)
        self._dual_label = is_dual_label(self._records(np.arange(min(self.blocks, _TRIAL_BLOCKS))))
        if self._dual_label:
            log.warning("%s: %s", path, DUAL_LABEL)

    def _records(self, blocks: NDArray[np.int64]) -> Records:
        starts, size = blocks * BLOCK_RECORDS, self._layout.itemsize
        ends = np.minimum(starts + BLOCK_RECORDS, self.plies)
        return np.frombuffer(b"".join(self._read_spans(starts * size, ends * size)), self._layout)

    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        records = self._records(blocks)
        records = without_moves(records) if self._dual_label else records
        samples = _single_positions(legal_records(records, self._scale))
        self.records_read += len(records)
        self.faults += len(records) - samples.rows
        return samples

    def _first_block(self) -> bytes:
        """Only its positions, which a relabelled copy shares."""
        size, rows = self._layout.itemsize, min(self.plies, BLOCK_RECORDS)
        (data,) = self._read_spans(np.array([0]), np.array([rows * size]))
        return np.frombuffer(data, np.uint8).reshape(rows, size)[:, :_POSITION_BYTES].tobytes()


class _Games(TeacherFile):
    """Nothing marks where a game starts, so opening one reads through it, and keeps each end."""

    def __init__(self, path: Path, scale: float, size: int, played_moves: bool) -> None:
        super().__init__(path, scale)
        self._played_moves, self._bounds, self.plies = played_moves, np.zeros(1, np.int64), 0
        if size:
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            ends, self.plies = game_ends(np.frombuffer(mapped, np.uint8))
            self._bounds = np.append(self._bounds, ends)
        self.blocks = len(self._bounds) - 1
        self._warn_of_tail(size, int(self._bounds[-1]))

    def read(self, blocks: NDArray[np.int64], value_horizon: float = 0) -> Samples:
        return game_samples(self._games(blocks), value_horizon)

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
            for found in HCPE3.examine(data, "", self._scale)
            if isinstance(found, ImportedGame)
        ]
        self.records_read += len(blocks)
        self.faults += len(blocks) - len(games)
        return list(map(_without_targets, games)) if self._played_moves else games


def _without_targets(game: Game) -> Game:
    nothing = np.zeros(0, np.uint16)
    offsets = np.zeros_like(game.policy_offsets)
    return replace(game, policy_offsets=offsets, policy_codes=nothing, policy_weights=nothing)


def _single_positions(records: LegalRecords) -> Samples:
    """A record that has no move gets a policy weight of 0, and so teaches the value alone."""
    rows, black_results = len(records.moves), _BLACK_RESULTS[records.winners]
    boards, policy = np.zeros(rows, BOARD), np.zeros((rows, 2), np.uint16)
    boards["squares"] = records.squares
    boards["hand"], boards["enemy_hand"] = records.hands[:, 0], records.hands[:, 1]
    _face_the_mover(boards, records.turns, records.moves, policy)
    results = np.where(records.turns, 1 - black_results, black_results)
    histories, counts = np.zeros((rows, HISTORY_PLIES), np.uint16), np.ones(rows, np.uint16)
    leads = np.full((rows, len(LEAD_PLIES)), NO_LEAD, np.int8)
    return as_samples(Unrolled(boards, histories, results, records.values, leads, counts, policy))


@kernel
def _face_the_mover(boards: Any, turns: Any, moves: Any, policy: Any) -> None:
    for row in range(len(boards)):
        if turns[row]:
            turn_round(boards[row], boards[row])
        if moves[row]:
            policy[row, 0], policy[row, 1] = label_of(oriented(signed(moves[row]), turns[row])), 1


def compile_kernels() -> None:
    """Fill the kernel cache for learning from games and from files."""
    game_samples([])
    _single_positions(legal_records(np.zeros(0, HCPE), SCALE))
    game_ends(np.frombuffer(b"\0", np.uint8))
