"""Runs one GPU path on stub GPU 1, and marks a step, batch, swap or each rating in the trace.

python probe.py learner|small-card|evaluator|swap|ratings CONFIG [SECTION.KEY=VALUE]...
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar
from unittest import mock

from onnxruntime import InferenceSession

from generator.evaluators.accuracy import trial_leaves
from generator.evaluators.interface import IN_FLIGHT
from generator.evaluators.registry import open_evaluator
from kifumill.bench.learner import training_step
from kifumill_core.config import Config
from kifumill_core.config.loading import load_config
from kifumill_core.network.initial import random_model

GPU = 1
STEPS_BEFORE_AVERAGING = 11
RATINGS = 4

Result = TypeVar("Result")


def mark() -> None:
    ctypes.CDLL("libcuda.so.1").stub_note(b"mark")


def on_a_new_thread(work: Callable[[], Result]) -> Result:
    """A new thread starts on GPU 0, whichever GPU the others have selected."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def marked(work: Callable[[], object], warm_up: int) -> None:
    for _ in range(warm_up):
        work()
    mark()
    work()
    mark()


def learner(config: Config, warm_up: int = STEPS_BEFORE_AVERAGING) -> None:
    marked(training_step(config.network, config.learner, GPU), warm_up)


def evaluator(config: Config) -> None:
    """As in a worker, one thread loads the model and another runs it."""
    model, rows = random_model(config.network, 0), config.worker.batch_size
    threads: dict[InferenceSession, set[threading.Thread]] = {}
    run = InferenceSession.run_with_ortvaluevector

    def noted_run(session: InferenceSession, *arguments: object) -> None:
        threads.setdefault(session, set()).add(threading.current_thread())
        run(session, *arguments)

    with mock.patch.object(InferenceSession, run.__name__, noted_run):
        opened = on_a_new_thread(partial(open_evaluator, model, config.evaluator, GPU, rows))
    if opened.fallback:
        sys.exit(f"the model {opened.fallback}")
    leaves = trial_leaves((), rows, seed=0)
    marked(lambda: opened.evaluate(leaves, rows), IN_FLIGHT)
    if any(len(each) > 1 for each in threads.values()):
        sys.exit("two lanes share a session of ONNX Runtime")


def ratings(config: Config) -> None:
    """As the rater does: open a model and its anchor, play them, and drop both."""
    rows = config.worker.batch_size
    leaves = trial_leaves((), rows, seed=0)

    def rate(seed: int) -> None:
        models = random_model(config.network, seed), random_model(config.network, 0)
        for opened in [open_evaluator(model, config.evaluator, GPU, rows) for model in models]:
            opened.evaluate(leaves, rows)

    for seed in range(1, RATINGS + 1):
        rate(seed)
        for thread in threading.enumerate():
            if thread.name.startswith("onnxruntime"):  # each frees its own session, and ends
                thread.join(timeout=10)
        mark()


def swap(config: Config) -> None:
    """Also prints the longest that loading a model held up another thread."""
    model, rows = random_model(config.network, 0), config.worker.batch_size
    load = partial(open_evaluator, model, config.evaluator, GPU, rows, beside_play=True)
    in_play, ticks = [load()], []

    def load_beside_a_clock() -> None:
        with ThreadPoolExecutor(1) as loader:
            ticks.append(time.perf_counter())
            loading = loader.submit(load)
            while not loading.done():
                time.sleep(0.001)
                ticks.append(time.perf_counter())
            in_play.append(loading.result())

    sys.setswitchinterval(0.0002)  # as in play
    marked(load_beside_a_clock, warm_up=0)
    print(f"longest pause {1000 * max(b - a for a, b in pairwise(ticks)):.0f} ms")


if __name__ == "__main__":
    kind, path, *settings = sys.argv[1:]
    probes = {"learner": learner, "evaluator": evaluator, "swap": swap, "ratings": ratings}
    probes["small-card"] = partial(learner, warm_up=1)
    probes[kind](load_config(Path(path), settings))
