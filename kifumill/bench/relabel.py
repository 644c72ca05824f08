"""Relabelling's speed from file to file, and against the bare evaluator."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generator.evaluators.interface import Evaluator
from generator.evaluators.standin import StandIn
from generator.labelling.labeller import open_models
from kifumill.arena.sides import find_model
from kifumill.bench.ingest import dense_games
from kifumill.data.relabel.job import Relabel, relabel_with
from kifumill_core.config import Config
from kifumill_core.formats.teacher import HCPE, write_hcpe
from kifumill_core.model.trial import read_user_model
from kifumill_core.records.game import Game
from kifumill_core.records.legality import pack_game
from kifumill_core.shogi.encoding import encode_positions
from kifumill_core.shogi.leaves import new_leaves
from kifumill_core.shogi.sfen import parse_sfen

_ROUNDS = 5
_LEAST_ROUND_SECONDS = 0.1
_FIRST_RECORDS = 64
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


class _Bench:
    """Made-up games as an hcpe file in `folder`, and as batches for the bare evaluator."""

    def __init__(self, job: Relabel, evaluator: Evaluator, gpu: int, games: list[Game]) -> None:
        self._job, self._evaluator, self._gpu = job, evaluator, gpu
        packed = b"".join(write_hcpe(game, parse_sfen(game.start_sfen)) for game in games)
        self._records = np.frombuffer(packed, HCPE).copy()
        self._records["score"] = 0  # a mate score would spare an evaluation
        rows = job.config.worker.batch_size
        boards = np.concatenate([pack_game(game).positions for game in games])
        self._batches = [new_leaves(rows) for _ in range(_BARE_BATCHES)]
        rng = np.random.default_rng(0)
        for leaves in self._batches:
            chosen = rng.integers(len(boards), size=rows)
            encode_positions(boards[chosen], np.zeros(rows, np.bool_), leaves)
            leaves.offsets[:] = 0  # as in relabelling, no move's logit is asked for

    def write_input(self, count: int) -> None:
        with self._job.files[0].open("wb") as file:
            for first in range(0, count, len(self._records)):
                file.write(self._records[: count - first].data)
            file.flush()
            os.fsync(file.fileno())  # or writing it out would be timed too

    def relabel(self) -> tuple[float, float]:
        """The wall time and the CPU time."""
        job, wall, cpu = self._job, time.perf_counter(), time.process_time()
        relabel_with(job, self._evaluator, self._gpu)
        spent = time.perf_counter() - wall, time.process_time() - cpu
        shutil.rmtree(job.out)
        return spent

    def bare_rate(self, seconds: float) -> float:
        rows, began = 0, time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds or not rows:
            leaves = self._batches[rows // len(self._batches[0].values) % _BARE_BATCHES]
            self._evaluator.evaluate(leaves, len(leaves.values))
            rows += len(leaves.values)
        return rows / spent


def bench_relabel(
    config: Config, model: Path | None, gpu: int, simulations: int, seconds: float
) -> RelabelSpeed:
    """Relabel for about `seconds` in all. With a `model`, rounds of it alone come in between."""
    evaluator: Evaluator = StandIn()
    if model:
        evaluator = open_models([read_user_model(find_model(model))[0]], config, gpu)
    with tempfile.TemporaryDirectory(prefix="kifumill-relabel-") as scratch:
        job = Relabel([Path(scratch, "in.hcpe")], Path(scratch, "out"), config, simulations)
        bench, count = _Bench(job, evaluator, gpu, dense_games()), _FIRST_RECORDS
        bench.write_input(count)
        bench.relabel()  # loads the kernels
        clock = 1 if gpu < 0 else 0  # waiting for the disk says nothing of how many fit in a round
        each = max(_LEAST_ROUND_SECONDS, seconds / _ROUNDS)
        while (spent := bench.relabel()[clock]) < each / 4:
            bench.write_input(count := 4 * count)
        bench.write_input(count := max(_FIRST_RECORDS, round(count * each / spent)))
        compared, rates, cpu_rates, bare = bool(model and not simulations), [], [], []
        for _ in range(_ROUNDS):
            wall, cpu = bench.relabel()
            rates.append(count / wall)
            cpu_rates.append(count / cpu)
            if compared:
                bare.append(bench.bare_rate(wall))
    return RelabelSpeed(
        evaluator.description,
        statistics.median(rates),
        statistics.median(cpu_rates),
        count,
        statistics.median(bare) if compared else None,
        statistics.median(np.divide(rates, bare).tolist()) if compared else None,
    )
