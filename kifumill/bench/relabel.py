"""Relabelling's speed from file to file, and against the bare evaluator."""

import itertools
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generator.evaluators.interface import Evaluator
from generator.evaluators.standin import StandIn
from generator.labelling.labeller import open_models
from kifumill.bench.games import dense_games
from kifumill.bench.timing import stopwatch
from kifumill.data.output import write_joined
from kifumill.data.relabel.job import Relabel, relabel_with
from kifumill.data.relabel.recipe import LeafUse
from kifumill.data.stamps import shown
from kifumill_core.config import Config
from kifumill_core.formats.books.openings import load_openings
from kifumill_core.formats.books.roots import play_line
from kifumill_core.formats.teacher.files import teacher_members
from kifumill_core.formats.teacher.huffman import encode_boards
from kifumill_core.formats.teacher.positions import HCPE_FORMAT, PSV_FORMAT, write_hcpe
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.formats.teacher.table import POSITION_FORMATS
from kifumill_core.formats.text.usi_lines import format_usi_line
from kifumill_core.network.onnx.trial import read_user_model
from kifumill_core.records.game import Game
from kifumill_core.records.legality import pack_game
from kifumill_core.run.models import find_model
from kifumill_core.shogi.encoding import encode_positions
from kifumill_core.shogi.leaves import Leaves, new_leaves
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError

_ROUNDS = 5
_LEAST_ROUND_SECONDS = 0.1
_FIRST_RECORDS = 64
_MOST_RECORDS = 1 << 20
_BARE_BATCHES = 8


class RelabelSpeed(NamedTuple):
    """Medians of several rounds."""

    evaluator: str
    positions_per_second: float
    """By wall time, until the output is safely on disk."""
    positions_per_cpu_second: float
    positions: int
    """In one round."""
    bare_evals_per_second: float | None
    """The same evaluator on ready-made batches. None for the stand-in, and with a search."""
    ratio: float | None


class _BareEvaluator(Evaluator):
    """Times an evaluator on ready-made batches.

    As an evaluator itself, it follows each call with as much bare work. The machine's speed drifts
    by more than relabelling costs, so only such short turns give a steady ratio.
    """

    def __init__(self, evaluator: Evaluator, rows: int, games: list[Game]) -> None:
        self._evaluator, self._rows, self.description = evaluator, rows, evaluator.description
        self.reads_history = evaluator.reads_history
        boards = np.concatenate([pack_game(game).positions for game in games])
        batches, rng = [new_leaves(rows) for _ in range(_BARE_BATCHES)], np.random.default_rng(0)
        for leaves in batches:
            chosen = boards[rng.integers(len(boards), size=rows)]
            encode_positions(chosen, np.zeros(rows, np.bool_), leaves)
            leaves.offsets[:] = 0  # as in relabelling, no move's logit is asked for
        self._batches, self.seconds, self.cpu_seconds = itertools.cycle(batches), 0.0, 0.0

    def run(self, rows: int) -> None:
        elapsed = stopwatch()
        for first in range(0, rows, self._rows):
            self._evaluator.evaluate(next(self._batches), min(self._rows, rows - first))
        wall, cpu = elapsed()
        self.seconds += wall
        self.cpu_seconds += cpu

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._evaluator.evaluate(leaves, rows)
        self.run(rows)


class _Bench:
    """The same records over and over, as the input of a job."""

    def __init__(self, job: Relabel, evaluator: Evaluator, gpu: int, records: Records) -> None:
        self._job, self._evaluator, self._gpu, self.count = job, evaluator, gpu, 0
        self._records = records.copy()
        self._records["score"] = 0  # a mate score would spare an evaluation

    def _write_input(self, count: int) -> None:
        self.count = count
        firsts = range(0, count, len(self._records))
        write_joined(self._job.files[0], (self._records[: count - at].tobytes() for at in firsts))

    def size_input(self, seconds: float) -> None:
        """Make the file about so many seconds of work."""
        self._write_input(_FIRST_RECORDS)
        self.relabel()  # loads the kernels
        clock = 1 if self._gpu < 0 else 0  # time spent waiting for the disk would mislead
        while (spent := self.relabel()[clock]) < seconds / 4:
            self._write_input(4 * self.count)
        self._write_input(max(_FIRST_RECORDS, round(self.count * seconds / spent)))

    def relabel(self, evaluator: Evaluator | None = None) -> tuple[float, float]:
        """The wall time and the CPU time."""
        elapsed = stopwatch()
        relabel_with(self._job, evaluator or self._evaluator, self._gpu)
        spent = elapsed()
        shutil.rmtree(self._job.out)
        return spent

    def compare(self, bare: _BareEvaluator) -> tuple[float, float, float]:
        """As `relabel`, and the bare evaluator's wall time for as many positions."""
        bare.seconds = bare.cpu_seconds = 0.0
        if self._gpu >= 0 or self._job.config.worker.threads > 1:
            bare.run(self.count)  # in turns, other threads would work on during the bare ones
            return *self.relabel(), bare.seconds
        wall, cpu = self.relabel(bare)
        return wall - bare.seconds, cpu - bare.cpu_seconds, bare.seconds


def _sample(positions: Path | None, games: list[Game]) -> tuple[PositionFormat, Records]:
    """The first records of a PSV or hcpe file, a file of SFENs as PSV, or the games as hcpe."""
    if positions is None:
        packed = b"".join(write_hcpe(game, parse_sfen(game.start_sfen)) for game in games)
        return HCPE_FORMAT, HCPE_FORMAT.whole_records(packed)
    known = POSITION_FORMATS.get(positions.suffix.lower())
    if known and known.has_labels:
        members = teacher_members(positions, POSITION_FORMATS)
        head = next(members).member.stream.read(_MOST_RECORDS * known.record_bytes)
        if len(head) < known.record_bytes:
            raise KifumillError(f"{shown(positions)} holds no position: name another file")
        return known, known.whole_records(head)
    lines = (format_usi_line(each.sfen, list(each.moves)) for each in load_openings(positions))
    boards = np.concatenate([play_line(line).boards for line in lines])
    records = np.zeros(len(boards), PSV_FORMAT.layout)
    records["position"] = encode_boards(PSV_FORMAT.codec, boards, np.ones(len(boards), np.bool_))
    return PSV_FORMAT, records


def bench_relabel(
    config: Config,
    model: Path | None,
    gpu: int,
    simulations: int,
    seconds: float,
    leaves: LeafUse | None = None,
    positions: Path | None = None,
) -> RelabelSpeed:
    """Relabel for about `seconds` in all. With a `model` and no search, also time that alone."""
    evaluator: Evaluator = StandIn()
    if model:
        evaluator = open_models([read_user_model(find_model(model))[0]], config, gpu)
    games, compared = dense_games(), bool(model and not simulations)
    with tempfile.TemporaryDirectory(prefix="kifumill-relabel-") as scratch:
        known, records = _sample(positions, games)
        source = Path(scratch, "in" + known.extensions[0])
        job = Relabel([source], Path(scratch, "out"), config, simulations, leaves=leaves)
        bench = _Bench(job, evaluator, gpu, records)
        bench.size_input(max(_LEAST_ROUND_SECONDS, seconds / _ROUNDS))
        bare = _BareEvaluator(evaluator, config.worker.batch_size, games)
        times = [bench.compare(bare) if compared else bench.relabel() for _ in range(_ROUNDS)]
    rates = bench.count / np.array(times)
    wall, cpu, *bare_rate = np.median(rates, axis=0).tolist()
    if not compared:
        return RelabelSpeed(evaluator.description, wall, cpu, bench.count, None, None)
    ratio = float(np.median(rates[:, 0] / rates[:, 2]))
    return RelabelSpeed(evaluator.description, wall, cpu, bench.count, bare_rate[0], ratio)
