"""Runs one GPU path on stub GPU 1, and marks one step, batch or swap of it in the trace.

python probe.py learner|evaluator|swap CONFIG [SECTION.KEY=VALUE]...
"""

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

from generator.evaluators.accuracy import trial_leaves
from generator.evaluators.interface import IN_FLIGHT, fallback_of
from generator.evaluators.registry import open_evaluator
from kifumill.bench.learner import training_step
from kifumill_core.config import Config
from kifumill_core.config.loading import load_config
from kifumill_core.model.initial import random_model

GPU = 1
STEPS_BEFORE_AVERAGING = 11


def marked(work: Callable[[], object], warm_up: int) -> None:
    note = ctypes.CDLL("libcuda.so.1").stub_note
    for _ in range(warm_up):
        work()
    note(b"mark")
    work()
    note(b"mark")


def learner(config: Config) -> None:
    marked(training_step(config.network, config.learner, GPU), STEPS_BEFORE_AVERAGING)


def evaluator(config: Config) -> None:
    rows = config.worker.batch_size
    opened = open_evaluator(random_model(config.network, 0), config.evaluator, GPU, rows)
    if fallback := fallback_of(opened):
        sys.exit(f"the model {fallback}")
    leaves = trial_leaves((), rows, seed=0)
    marked(lambda: opened.evaluate(leaves, rows), IN_FLIGHT)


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
    {"learner": learner, "evaluator": evaluator, "swap": swap}[kind](
        load_config(Path(path), settings)
    )
