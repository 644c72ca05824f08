"""Parts for `compile_ahead` that use the evaluators' kernels."""

import numpy as np

from generator.evaluators.host import Buffers
from generator.evaluators.registry import open_evaluator
from kifumill_core.config import Config
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.initial import random_model
from kifumill_core.run.compilers import Part
from kifumill_core.shogi.compiling import use_features
from kifumill_core.shogi.leaves import new_leaves


def evaluator_parts(gpu: int) -> list[Part]:
    """What evaluating on that GPU needs. -1 is the CPU."""
    return [use_cpu_evaluators if gpu < 0 else use_device_buffers, use_features]


def use_cpu_evaluators() -> None:
    defaults = Config()
    for evaluator in (defaults.evaluator, EvaluatorSettings(backend="onnxruntime")):
        open_evaluator(random_model(defaults.network, seed=0), evaluator, -1, batch_size=1)


def use_device_buffers() -> None:
    buffers, leaves = Buffers(1, np.zeros, reads_history=False), new_leaves(1)
    buffers.put_questions(leaves, 0, 1)
    buffers.take_answers(leaves, 0, 1)
