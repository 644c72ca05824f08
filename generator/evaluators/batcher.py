"""Merges the search threads' leaves into full batches, and runs the network on them.

Search threads copy their rows in and their answers out, so the evaluator threads do nothing but
evaluate. There is one for each batch in flight: they take turns to submit, and each waits for its
own. A group may straddle batches. A batch leaves part-filled only when no search thread can add to
it, or the batcher is `eager`. The lock guards the open batch, the spare ones, the idle count and
the totals; a sealed batch belongs to one evaluator thread until it is `answered`.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

from generator.evaluators.interface import IN_FLIGHT
from generator.evaluators.lineup import Lineup, Model
from kifumill_core.jit import kernel
from kifumill_core.shogi.leaves import Leaves, new_leaves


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


class Closed(Exception):
    """The batcher was closed while a search thread waited for it."""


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


class DirectBatcher:
    """`Batcher`'s interface for a lone thread: it evaluates each group itself, at once."""

    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup

    def submit(self, leaves: Leaves, rows: int) -> Model:
        while model := self.lineup.current():
            model.evaluator.evaluate(leaves, rows)
            if self.lineup.accept(model, leaves, rows):
                return model
        raise Closed

    def collect(self, model: Model, leaves: Leaves) -> tuple[int, int]:
        return model.tag, 0

    def pass_turn(self) -> None:
        pass


class Batcher:
    """Batches of `size` rows for `threads` search threads. Another thread must run `serve`.

    If it is `eager`, a batch that is over half full leaves at once. That is for a lone thread with
    two groups: if its groups shared a batch, it could no longer search one while the device
    evaluates the other.
    """

    def __init__(self, lineup: Lineup, size: int, threads: int, eager: bool = False) -> None:
        self._size, self._threads = size, threads
        self._enough = size // 2 + 1 if eager else size
        self._lock = threading.Lock()
        self._open, self._idle, self._closed = _Batch(size), 0, False
        self._spare: list[_Batch] = []
        self._sealed: SimpleQueue[_Batch | None] = SimpleQueue()
        self.lineup = lineup
        self._turn = threading.Lock()  # to take the next sealed batch and submit it
        self._followers: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self.batches = self.evaluations = self._in_flight = 0
        self._device_seconds = self._busy_since = 0.0

    @property
    def device_seconds(self) -> float:
        """The time for which the device has had at least one batch."""
        with self._lock:
            return self._device_seconds + bool(self._in_flight) * self._busy_spell()

    def submit(self, leaves: Leaves, rows: int) -> list[Share]:
        """Queue the first `rows` leaves, and give what `collect` needs to find their answers."""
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
                if batch.rows >= self._enough:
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

    def pass_turn(self) -> None:
        """A search thread has work but no leaves just now, so the others must not wait for it."""
        with self.away():
            if self._closed:
                raise Closed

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
        self.lineup.close()

    def serve(self) -> None:
        """The first evaluator thread's whole life. It starts the others when a model needs them."""
        self._serve_in_turn()
        for thread in self._followers:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _serve_in_turn(self) -> None:
        while True:
            self._turn.acquire()
            if (batch := self._sealed.get()) is None:
                self._sealed.put(None)  # for the next thread
                self._turn.release()
                return
            try:
                sound = self._answer(batch)
            except BaseException as error:
                self._errors.append(error)
                self.close()
            with self._lock:
                if self._closed or sound:
                    batch.answered.set()
                else:
                    self._sealed.put(batch)  # for the next model

    def _answer(self, batch: _Batch) -> bool:
        """Gives up the turn once the batch is submitted. False if it has no sound answers."""
        try:
            if (model := self.lineup.current()) is None:
                return False
            self._count_in_flight(+1)
            wait = model.evaluator.submit(batch.leaves, batch.rows)
            if model.evaluator.answers_later and not self._followers:
                self._start_followers()
        finally:
            self._turn.release()
        wait()
        self._count_in_flight(-1)
        return self._accept(batch, model)

    def _accept(self, batch: _Batch, model: Model) -> bool:
        if not self.lineup.accept(model, batch.leaves, batch.rows):
            return False
        batch.tag = model.tag
        with self._lock:
            self.batches += 1
            self.evaluations += batch.rows
        return True

    def _start_followers(self) -> None:
        for index in range(1, IN_FLIGHT):
            thread = threading.Thread(
                target=self._serve_in_turn, name=f"evaluator-{index}", daemon=True
            )
            self._followers.append(thread)
            thread.start()

    def _count_in_flight(self, change: int) -> None:
        with self._lock:
            if self._in_flight:
                self._device_seconds += self._busy_spell()
            self._in_flight, self._busy_since = self._in_flight + change, time.perf_counter()

    def _busy_spell(self) -> float:
        return time.perf_counter() - self._busy_since
