"""Merges the search threads' leaves into full batches, and runs the network on them.

Search threads copy their rows in and their answers out, so the evaluator thread does nothing but
evaluate. A group may straddle batches. A batch leaves part-filled only when no search thread can
add to it. The lock guards the open batch, the spare ones and the idle count; a sealed batch
belongs to the evaluator thread until it is `answered`.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

from generator.evaluators.interface import Evaluator, model_tag
from kifumill_core.jit import kernel
from kifumill_core.leaves import Leaves, new_leaves

log = logging.getLogger(__name__)

_LARGEST_LOGIT = 1e6


@kernel
def _copy_questions(source: Leaves, start: int, target: Leaves, row: int, rows: int) -> None:
    first, place = source.offsets[start], target.offsets[row]
    labels, copied = source.labels[first:], target.labels[place:]
    for index in range(source.offsets[start + rows] - first):
        copied[index] = labels[index]
    for index in range(rows):
        target.offsets[row + index + 1] = source.offsets[start + index + 1] - first + place
        features, row_copy = source.features[start + index], target.features[row + index]
        for column in range(len(features)):
            row_copy[column] = features[column]


@kernel
def _copy_answers(source: Leaves, row: int, target: Leaves, start: int, rows: int) -> None:
    first = source.offsets[row]
    logits, copied = source.logits[first:], target.logits[target.offsets[start] :]
    for index in range(source.offsets[row + rows] - first):
        copied[index] = logits[index]
    for index in range(rows):
        target.values[start + index] = source.values[row + index]


@kernel
def answers_are_sound(leaves: Leaves, rows: int) -> bool:
    """Whether all values are probabilities and all logits of a sane size. NaN is neither."""
    sound = True
    for index in range(leaves.offsets[rows]):
        sound &= abs(leaves.logits[index]) <= _LARGEST_LOGIT
    for row in range(rows):
        sound &= 0 <= leaves.values[row] <= 1
    return sound


class Closed(Exception):
    """The batcher was closed while a search thread waited for it."""


class _Model(NamedTuple):
    evaluator: Evaluator
    generation: int
    tag: int


class _Batch:
    def __init__(self, size: int) -> None:
        self.leaves = new_leaves(size)
        self.answered = threading.Event()
        self.rows = self.readers = self.idle_waiters = self.tag = 0


class Share(NamedTuple):
    """Rows `start` on of a group, which lie at `row` of a batch."""

    batch: _Batch
    row: int
    start: int
    rows: int


class Batcher:
    def __init__(self, evaluator: Evaluator, generation: int, size: int, threads: int) -> None:
        self._size, self._threads = size, threads
        self._lock = threading.Lock()
        self._open, self._idle, self._closed = _Batch(size), 0, False
        self._spare: list[_Batch] = []
        self._sealed: SimpleQueue[_Batch | None] = SimpleQueue()
        self._swapped = threading.Condition()  # guards the models
        self.generation, self.first_tag = generation, model_tag(evaluator, generation)
        self._models = [_Model(evaluator, generation, self.first_tag)]  # the current one is last
        self._swaps = 0
        self.batches = self.evaluations = 0
        self.device_seconds = 0.0
        self.fault = ""

    def swap_model(self, evaluator: Evaluator, generation: int) -> None:
        """Use a model from the next batch on. The one before is kept in case this one fails."""
        with self._swapped:
            self._swaps += 1
            model = _Model(evaluator, generation, model_tag(evaluator, generation, self._swaps))
            self._models = [*self._models[-1:], model]
            self._swapped.notify()

    def submit(self, leaves: Leaves, rows: int) -> list[Share]:
        shares, start = [], 0
        with self._lock:
            while start < rows:
                batch = self._open
                share = Share(batch, batch.rows, start, min(rows - start, self._size - batch.rows))
                _copy_questions(leaves, start, batch.leaves, share.row, share.rows)
                shares.append(share)
                start += share.rows
                batch.rows += share.rows
                batch.readers += 1
                if batch.rows == self._size:
                    self._seal()
        return shares

    def collect(self, shares: list[Share], leaves: Leaves) -> tuple[int, int]:
        """Wait for the answers. Gives the last row's model tag, and its first row."""
        tag, first_row = -1, 0
        for batch, row, start, rows in shares:
            with self._lock:
                if self._closed:
                    raise Closed
                if batch is self._open:
                    batch.idle_waiters += 1
                    self._fall_idle()
            batch.answered.wait()
            if self._closed:
                raise Closed
            _copy_answers(batch.leaves, row, leaves, start, rows)
            if batch.tag != tag:
                tag, first_row = batch.tag, start
            with self._lock:
                batch.readers -= 1
                if batch.readers == 0:
                    batch.rows = 0
                    batch.answered.clear()
                    self._spare.append(batch)
        return tag, first_row

    def leave(self) -> None:
        """A search thread will submit no more."""
        with self._lock:
            self._fall_idle()

    @contextmanager
    def away(self) -> Iterator[None]:
        """A search thread will submit nothing for a while."""
        self.leave()
        try:
            yield
        finally:
            with self._lock:
                self._idle -= 1

    def _fall_idle(self) -> None:
        self._idle += 1
        if self._idle == self._threads and self._open.rows:
            self._seal()

    def _seal(self) -> None:
        batch, self._open = self._open, self._spare.pop() if self._spare else _Batch(self._size)
        self._idle -= batch.idle_waiters
        batch.idle_waiters = 0
        self._sealed.put(batch)
        if self._closed:
            batch.answered.set()

    def close(self) -> None:
        """Make `serve` return, and every `collect` raise Closed."""
        with self._lock:
            self._closed = True
            self._open.answered.set()
            self._sealed.put(None)
        with self._swapped:
            self._swapped.notify()

    def serve(self) -> None:
        """The evaluator thread's whole life."""
        try:
            while batch := self._sealed.get():
                try:
                    self._evaluate(batch)
                except BaseException:
                    self.close()
                    raise
                finally:
                    batch.answered.set()
        finally:
            while not self._sealed.empty():
                if batch := self._sealed.get():
                    batch.answered.set()

    def _evaluate(self, batch: _Batch) -> None:
        while model := self._current_model():
            started = time.perf_counter()
            model.evaluator.evaluate(batch.leaves, batch.rows)
            self.device_seconds += time.perf_counter() - started
            if answers_are_sound(batch.leaves, batch.rows):
                batch.tag, self.generation, self.fault = model.tag, model.generation, ""
                self.batches += 1
                self.evaluations += batch.rows
                return
            self._drop(model)

    def _current_model(self) -> _Model | None:
        """Waits while there is none. None once closed."""
        with self._swapped:
            self._swapped.wait_for(lambda: self._models or self._closed)
            return None if self._closed else self._models[-1]

    def _drop(self, model: _Model) -> None:
        with self._swapped:
            self._models = [kept for kept in self._models if kept is not model]
            fault = f"model {model.generation} returns NaN or values out of range"
            if self._models:
                log.error("%s: playing on with model %d", fault, self._models[-1].generation)
            else:
                log.error("%s: play waits for another model", fault)
                self.fault = fault
