"""Opening books: backing up and writing a large one, and growing one against self-play."""

import resource
import statistics
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import open_evaluator
from generator.labelling.labeller import searches_at_once
from generator.selfplay.slots import GameSlots
from generator.selfplay.starts import GameStarter
from generator.selfplay.timed_play import TimedPlay
from kifumill.bench.timing import median_ratio, stopwatch
from kifumill.data.book.devices import Devices
from kifumill.data.book.frontier import choose_next
from kifumill.data.book.given import Given
from kifumill.data.book.graph import BookGraph, Indices, legal_codes
from kifumill.data.book.growth import Growth
from kifumill.data.book.roots import add_roots
from kifumill.data.book.state import WorkFolder
from kifumill.data.book.writing import BookText
from kifumill.data.output import write_joined
from kifumill_core.config import Config
from kifumill_core.formats.scores import PSV_SCALE
from kifumill_core.network.onnx.model_file import Model
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.progress import no_progress

_ROUNDS = 5
_MOVES = 8
_BLOCK = 4096
_MOST_MADE_UP_AT_ONCE = 50_000


class WritingSpeed(NamedTuple):
    """Linking, backing up, sorting and writing a made-up book."""

    positions: int
    moves: int
    transpositions: int
    """Moves to a position that another move also leads to."""
    seconds: float
    """By wall time, until the book is safely on disk."""
    cpu_seconds: float
    positions_per_cpu_second: float
    peak_mb: float
    """Of the whole process, which also made the book up."""


def made_up_book(positions: int) -> BookGraph:
    """Grown as a real one is, but with random legal moves and scores in place of searches."""
    graph, rng = BookGraph(), np.random.default_rng(0)
    roots = add_roots(graph, None)
    searched = 0
    while searched < positions:
        most = min(positions - searched, max(1, searched), _MOST_MADE_UP_AT_ONCE)
        entries = choose_next(graph, roots, most)
        for first in range(0, len(entries), _BLOCK):
            _make_up_moves(graph, entries[first : first + _BLOCK], rng)
        searched += len(entries)
    return graph


def _make_up_moves(graph: BookGraph, entries: Indices, rng: np.random.Generator) -> None:
    """Each move has one rank everywhere, so that lines transpose and go round, as real ones do."""
    legal = legal_codes(graph.entries["board"][entries])
    ranks = np.random.default_rng(0).random(1 << 15)
    ranks[0] = 1
    codes = np.take_along_axis(legal, ranks[legal].argsort(axis=1)[:, :_MOVES], axis=1)
    parents = np.repeat(entries, np.count_nonzero(codes, axis=1))
    graph.add_moves(parents, codes[codes != 0], rng.normal(-50, 50, len(parents)))


def bench_writing(positions: int) -> WritingSpeed:
    BookText(made_up_book(1), Given())  # loads the kernels
    graph = made_up_book(positions)
    with tempfile.TemporaryDirectory(prefix="kifumill-book-") as scratch:
        elapsed = stopwatch()
        text = BookText(graph, Given())
        write_joined(Path(scratch, "book.db"), text.blocks())
        wall, cpu = elapsed()
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    transpositions = np.count_nonzero(graph.moves["child"] > 0) - len(graph.entries) + 1
    return WritingSpeed(
        *(text.positions, len(graph.moves), int(transpositions)),
        *(wall, cpu, text.positions / cpu, peak_kb * 1024 / 1e6),
    )


class GrowthSpeed(NamedTuple):
    """Medians of several rounds, by the CPU time of the whole process."""

    evaluator: str
    evals_per_second: float
    self_play_evals_per_second: float
    ratio: float
    lowest_ratio: float
    highest_ratio: float
    positions: int
    """In the book at the end."""


class _Counting(Evaluator):
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self.rows = evaluator, 0
        self.description, self.reads_history = evaluator.description, evaluator.reads_history

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._evaluator.evaluate(leaves, rows)
        self.rows += rows


def bench_growth(config: Config, model: Model, positions: int) -> GrowthSpeed:
    """One book grows to `positions` on the CPU, in turns with self-play of the same search."""
    evaluator = _Counting(open_evaluator(model, config.evaluator, -1, config.worker.batch_size))
    play, graph = _self_play(config, evaluator), BookGraph()
    growth = Growth(graph, add_roots(graph, None), config.search, PSV_SCALE)
    at_once, never = searches_at_once(config.worker, -1), threading.Event()
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch, closing(Devices()) as devices:
        (work := WorkFolder(Path(scratch, "book.db"))).path.mkdir()
        devices.add_here(lambda: evaluator, config, -1)
        growth.run(1, devices, at_once, work.append, never, no_progress)  # loads the kernels
        for turn in range(1, _ROUNDS + 1):
            evaluator.rows, elapsed = 0, stopwatch()
            goal = 1 + positions * turn // _ROUNDS
            growth.run(goal, devices, at_once, work.append, never, no_progress)
            wall, cpu = elapsed()
            ours.append(evaluator.rows / cpu)
            elapsed = stopwatch()
            leaves, _ = play.play(time.perf_counter() + wall)
            theirs.append(leaves / elapsed()[1])
    ratios = np.divide(ours, theirs)
    return GrowthSpeed(
        *(evaluator.description, statistics.median(ours), statistics.median(theirs)),
        *(median_ratio(ours, theirs), ratios.min(), ratios.max(), growth.positions),
    )


def _self_play(config: Config, evaluator: Evaluator) -> TimedPlay:
    search, selfplay, worker = config.search, config.selfplay, config.worker
    starter = GameStarter(search, selfplay, "bench", 0, ())
    games = GameSlots(
        *(worker.batch_size, 1, search, selfplay, worker.cache_mb << 20),
        next_start=starter.next_start,
        on_game=starter.note_finished,
    )
    play = TimedPlay(games, evaluator)
    play.play(0.0)  # loads the kernels
    return play
