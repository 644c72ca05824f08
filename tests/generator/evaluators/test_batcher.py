"""The batcher alone, with evaluators that answer when a test lets them."""

import queue
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from generator.evaluators.batcher import Batcher, Closed, DirectBatcher
from generator.evaluators.interface import DeviceEvaluator
from generator.evaluators.lineup import Lineup
from generator.evaluators.standin import StandIn
from kifumill_core.shogi.playouts import sample_leaves
from kifumill_core.system.errors import KifumillError
from tests.learning import wait_until

ROWS = 4


class Fixed(StandIn):
    def __init__(self, value, reopen=None):
        super().__init__()
        self.value, self.description = value, f"always {value}"
        self.reopen = reopen

    def evaluate(self, leaves, rows):
        super().evaluate(leaves, rows)
        leaves.values[:rows] = self.value


class Later(DeviceEvaluator):
    """Each submitted batch leaves an event in `started`, and is answered once that is set."""

    description = "later"

    def __init__(self, network):
        self.network, self.started = network, queue.Queue()

    def submit(self, leaves, rows):
        self.started.put(release := threading.Event())
        return lambda: release.wait(60) and self.network.evaluate(leaves, rows)

    def next(self):
        return self.started.get(timeout=60)


@contextmanager
def serving(evaluator):
    batcher = Batcher(Lineup(evaluator, expects_more=True), ROWS, threads=1)
    thread = threading.Thread(target=batcher.serve)
    thread.start()
    try:
        yield batcher
    finally:
        batcher.close()
        thread.join()


def ask(batcher, rows=ROWS, seed=0):
    leaves = sample_leaves(rows, seed)
    shares = batcher.submit(leaves, rows)
    return lambda: (batcher.collect(shares, leaves), leaves)[1]


def assert_stand_ins(leaves, seed):
    rows = len(leaves.values)
    StandIn().evaluate(wanted := sample_leaves(rows, seed), rows)
    np.testing.assert_array_equal(leaves.values, wanted.values)
    np.testing.assert_array_equal(leaves.logits, wanted.logits)


def test_groups_that_straddle_batches_get_their_own_answers():
    with serving(StandIn()) as batcher:
        answers = [ask(batcher, rows, seed=rows) for rows in (3, 6, 2)]
        for rows, answer in zip((3, 6, 2), answers, strict=True):
            assert_stand_ins(answer(), seed=rows)
        assert (batcher.batches, batcher.evaluations) == (3, 11)


def test_two_batches_are_in_flight_and_never_three():
    device = Later(StandIn())
    with serving(device) as batcher:
        answers = [ask(batcher, seed=seed) for seed in range(3)]
        first, second = device.next(), device.next()
        with pytest.raises(queue.Empty):
            device.started.get(timeout=0.2)
        second.set()
        device.next().set()  # while the first is still out
        first.set()
        for seed, answer in enumerate(answers):
            assert_stand_ins(answer(), seed)


def test_a_batch_that_fails_in_flight_goes_to_the_model_before():
    with serving(Later(StandIn())) as batcher:
        before, broken = batcher.lineup.in_use.evaluator, Later(Fixed(np.nan))
        batcher.lineup.add(broken, 1)
        answer = ask(batcher)  # the second evaluator thread now waits for a batch that never comes
        broken.next().set()
        before.next().set()
        assert_stand_ins(answer(), seed=0)
        assert batcher.lineup.in_use.generation == 0


@pytest.mark.parametrize(("value", "clamped"), [(-6e-8, 0), (1 + 2e-7, 1)])
def test_a_rounding_error_is_clamped_and_the_model_stays(value, clamped):
    with serving(Fixed(value)) as batcher:
        assert ask(batcher)().values.tolist() == [clamped] * ROWS
    DirectBatcher(Lineup(Fixed(value))).submit(leaves := sample_leaves(ROWS), ROWS)
    assert leaves.values.tolist() == [clamped] * ROWS


def test_a_model_that_overflows_comes_back_at_a_higher_precision_while_the_one_before_plays():
    loaded = threading.Event()
    with serving(Fixed(0.25)) as batcher:
        batcher.lineup.add(Fixed(np.inf, reopen=lambda: loaded.wait(60) and Fixed(0.75)), 1)
        assert ask(batcher)().values[0] == 0.25
        loaded.set()
        wait_until(lambda: ask(batcher)().values[0] == 0.75)
        assert batcher.lineup.in_use.generation == 1


def test_a_model_that_comes_back_late_does_not_displace_a_newer_one():
    loaded = threading.Event()
    with serving(Fixed(0.25)) as batcher:
        batcher.lineup.add(Fixed(np.inf, reopen=lambda: loaded.wait(60) and Fixed(0.75)), 1)
        ask(batcher)()
        batcher.lineup.add(Fixed(0.5), 2)
        loaded.set()
        wait_until(lambda: "model reopener" not in [each.name for each in threading.enumerate()])
        assert ask(batcher)().values[0] == 0.5


def test_the_only_model_is_no_fault_while_it_loads_again_and_is_one_if_that_fails():
    asked, given = threading.Event(), threading.Event()

    def reopen():
        asked.set()
        given.wait(60)
        raise KifumillError("out of memory")

    with serving(Fixed(np.nan, reopen)) as batcher:
        answer = ask(batcher)
        assert asked.wait(60) and batcher.lineup.fault == ""
        given.set()
        wait_until(lambda: "higher precision (out of memory)" in batcher.lineup.fault)
    with pytest.raises(Closed):
        answer()


def test_a_search_with_one_model_raises_the_precision_and_then_gives_up():
    leaves = sample_leaves(ROWS)
    DirectBatcher(Lineup(Fixed(np.nan, reopen=lambda: Fixed(0.5)))).submit(leaves, ROWS)
    assert leaves.values.tolist() == [0.5] * ROWS
    with pytest.raises(KifumillError, match="returns NaN"):
        DirectBatcher(Lineup(Fixed(np.nan, reopen=lambda: Fixed(1.5)))).submit(leaves, ROWS)
