"""Runs one GPU path on stub GPU 1, and marks one step or batch of it in the trace.

python probe.py learner|evaluator CONFIG [SECTION.KEY=VALUE]...
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

from generator.evaluators.accuracy import trial_leaves
from generator.evaluators.interface import IN_FLIGHT, fallback_of
from generator.evaluators.loading import open_evaluator
from kifumill.bench.learner import training_step
from kifumill_core.config import Config
from kifumill_core.config.loading import load_config
from kifumill_core.network.backend import Backend
from kifumill_core.network.initial import random_model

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
    backend = Backend.open(GPU, config.learner.cudnn, config.learner.precision)
    marked(training_step(config.network, config.learner, backend), STEPS_BEFORE_AVERAGING)


def evaluator(config: Config) -> None:
    rows = config.worker.batch_size
    opened = open_evaluator(random_model(config.network, 0), config.evaluator, GPU, rows)
    if fallback := fallback_of(opened):
        sys.exit(f"the model {fallback}")
    leaves = trial_leaves((), rows, seed=0)
    marked(lambda: opened.evaluate(leaves, rows), IN_FLIGHT)


if __name__ == "__main__":
    kind, path, *settings = sys.argv[1:]
    {"learner": learner, "evaluator": evaluator}[kind](load_config(Path(path), settings))
