"""Opening books: backing up and writing a large one, and growing one against self-play."""

import resource
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.registry import open_evaluator
from generator.labelling.labeller import searches_at_once
from generator.selfplay.slots import GameSlots
from generator.selfplay.starts import GameStarter
from generator.selfplay.timed_play import TimedPlay
from kifumill.bench.timing import stopwatch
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

_TURN_SECONDS = 0.25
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
    """The rates are by CPU time, which for the book is that of all its threads."""

    evaluator: str
    evals_per_second: float
    self_play_evals_per_second: float
    ratio: float
    positions: int


class _InTurns(Evaluator):
    """Evaluates for a book, and every so often gives self-play a turn of the same length.

    The machine's speed drifts, so only short turns give a steady ratio.
    """

    def __init__(self, evaluator: Evaluator, play: TimedPlay) -> None:
        self._evaluator, self._play, self._next_turn = evaluator, play, 0.0
        self.description, self.reads_history = evaluator.description, evaluator.reads_history
        self.rows, self.play_rows, self.play_seconds = 0, 0, 0.0

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._evaluator.evaluate(leaves, rows)
        self.rows += rows
        if time.perf_counter() >= self._next_turn:
            began = time.thread_time()
            self.play_rows += self._play.play(time.perf_counter() + _TURN_SECONDS)[0]
            self.play_seconds += time.thread_time() - began
            self._next_turn = time.perf_counter() + _TURN_SECONDS


def bench_growth(config: Config, model: Model, positions: int) -> GrowthSpeed:
    """A book grows from nothing on one thread of the CPU, against self-play of the same search."""
    config = replace(config, worker=replace(config.worker, threads=1))
    evaluator = open_evaluator(model, config.evaluator, -1, config.worker.batch_size)
    turns = _InTurns(evaluator, _self_play(config, evaluator))
    _grow(config, evaluator, 2)  # loads the kernels
    began = time.process_time()
    grown = _grow(config, turns, positions)
    ours = turns.rows / (time.process_time() - began - turns.play_seconds)
    theirs = turns.play_rows / turns.play_seconds
    return GrowthSpeed(evaluator.description, ours, theirs, ours / theirs, grown)


def _grow(config: Config, evaluator: Evaluator, positions: int) -> int:
    graph, at_once = BookGraph(), searches_at_once(config.worker, -1)
    growth = Growth(graph, add_roots(graph, None), config.search, PSV_SCALE)
    with tempfile.TemporaryDirectory() as scratch, closing(Devices()) as devices:
        (work := WorkFolder(Path(scratch, "book.db"))).path.mkdir()
        devices.add_here(lambda: evaluator, config, -1)
        growth.run(positions, devices, at_once, work.append, threading.Event(), no_progress)
    return growth.positions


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
