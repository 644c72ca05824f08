"""Labels a stream of blocks on one device, with the threads and batches that suit it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from generator.evaluators.ensemble import Ensemble
from generator.evaluators.interface import IN_FLIGHT, Evaluator
from generator.evaluators.lineup import Lineup
from generator.evaluators.registry import open_evaluator
from generator.labelling.blocks import Block, BlockQueue
from generator.labelling.by_network import NetworkLabeller
from generator.labelling.by_search import SearchLabeller
from generator.search.driver import Driver, drive_here
from generator.selfplay.threads import with_measured_threads
from kifumill_core.config import Config
from kifumill_core.config.loading import load_config
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.network.onnx.model_file import Model
from kifumill_core.run.memory import play_needs
from kifumill_core.system.memory import require_memory

_CPU_DEFAULTS = ("worker.batch_size=32",)
_GPU_DEFAULTS = ("worker.batch_size=1024",)
_NETWORK_THREADS = 2
"""That feed a GPU when there is no search."""
_LEAST_GROUP = 1024
"""Rows that a lone thread prepares at once. Its evaluator cuts them into batches itself."""
_BLOCK_GROUPS = 8
_LONE_BLOCK_GROUPS = 2
"""Work is saved only between blocks, and a large network is slow on a CPU."""


def labelling_config(path: Path | None, overrides: Sequence[str], gpu: int) -> Config:
    """As `load_config`, but without a file the batches are sized for the device."""
    defaults = () if path else _GPU_DEFAULTS if gpu >= 0 else _CPU_DEFAULTS
    return load_config(path, [*defaults, *overrides])


def open_models(models: Sequence[Model], config: Config, gpu: int) -> Evaluator:
    """One model, or the mean of several. Labels are kept, so it uses integers only if told to."""
    settings = config.evaluator
    if gpu < 0 and settings.precision == "auto" and settings.backend != "numba":
        settings = replace(settings, precision="fp32")
    members = [open_evaluator(model, settings, gpu, config.worker.batch_size) for model in models]
    return members[0] if len(members) == 1 else Ensemble(members)


class Layout(NamedTuple):
    """How one device's work is spread over threads and groups."""

    threads: int
    threaded: bool
    """False for a lone thread on the CPU, which evaluates its own leaves."""
    groups: int
    """Of each thread."""
    rows: int
    """Searches in each group."""
    cache_bytes: int
    """Of each thread."""


def searches_at_once(worker: WorkerSettings, gpu: int) -> int:
    """On one device. Beside the batches that are on it, one is being filled and one emptied."""
    return worker.games or worker.batch_size * (IN_FLIGHT + 2 if _is_threaded(worker, gpu) else 1)


def search_layout(evaluator: Evaluator, config: Config, simulations: int, gpu: int) -> Layout:
    """With enough threads to feed the evaluator. Raises KifumillError if the trees cannot fit."""
    search = replace(config.search, simulations=simulations)
    worker = with_measured_threads(config.worker, search, config.selfplay, evaluator, gpu)
    layout = _layout(worker, gpu)
    searches = layout.threads * layout.groups * layout.rows
    require_memory(play_needs(searches, search, worker.cache_mb))
    return layout


def _is_threaded(worker: WorkerSettings, gpu: int) -> bool:
    return gpu >= 0 or worker.threads > 1


def _layout(worker: WorkerSettings, gpu: int) -> Layout:
    threads, threaded = worker.threads, _is_threaded(worker, gpu)
    groups = max(2, (IN_FLIGHT + 2) // threads) if threaded else 1
    rows = max(1, searches_at_once(worker, gpu) // (groups * threads))
    return Layout(threads, threaded, groups, rows, (worker.cache_mb << 20) // threads)


class Labeller:
    """Labels by a search of `simulations`, or with 0 by the network alone.

    With one search thread on the CPU, everything runs on the caller's thread. After an error the
    labeller must not be used again.
    """

    def __init__(self, evaluator: Evaluator, config: Config, simulations: int, gpu: int) -> None:
        if simulations:
            layout = search_layout(evaluator, config, simulations, gpu)
        else:
            layout = _layout(config.worker.at_most(gpu, cores=_NETWORK_THREADS + 1), gpu)
        self._evaluator, self._batch_size = evaluator, config.worker.batch_size
        threads, self._threaded, groups, rows, cache_bytes = layout
        self._clients: Sequence[NetworkLabeller | SearchLabeller]
        if simulations:
            search = replace(config.search, simulations=simulations)
            self._clients = [
                SearchLabeller(groups, rows, search, cache_bytes) for _ in range(threads)
            ]
            self.block_size = rows
            """How many positions a block should have."""
        else:
            rows = self._batch_size * (
                1 if self._threaded else -(-_LEAST_GROUP // self._batch_size)
            )
            self._clients = [NetworkLabeller(groups, rows) for _ in range(threads)]
            self.block_size = rows * (_BLOCK_GROUPS if self._threaded else _LONE_BLOCK_GROUPS)

    def label(self, blocks: Iterable[Block]) -> None:
        """Returns once every block's `when_labelled` has been called, in order.

        Blocks are drawn only as they are needed. Both may happen on other threads.
        """
        queue, lineup = BlockQueue(blocks), Lineup(self._evaluator)
        for client in self._clients:
            client.begin(queue)
        if self._threaded:
            driver = Driver(self._clients, lineup, self._batch_size)
            driver.start()
            try:
                driver.wait()
            finally:
                driver.stop()
        else:
            drive_here(self._clients[0], lineup)
        self._evaluator = lineup.in_use.evaluator  # which may now have a higher precision
