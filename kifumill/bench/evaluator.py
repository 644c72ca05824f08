"""The CPU evaluator against plain fp32 ONNX Runtime, on one thread.

The baseline is only `InferenceSession.run` on planes that are already unpacked. The evaluator also
unpacks them and picks out the legal moves.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import onnxruntime

from generator.evaluators.accuracy import answer, drift, trial_leaves
from generator.evaluators.registry import open_evaluator
from kifumill.bench.games import latest_games
from kifumill.bench.timing import calls_per_second
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.onnx.feeding import plane_feeder
from kifumill_core.network.onnx.intake import OUTPUTS, ModelSpec, check_model
from kifumill_core.records.game import Game
from kifumill_core.shogi.leaves import Leaves

ROUNDS = 5
_ACCURACY_ROWS = 512
_RECENT_POSITIONS = 5000


class EvaluatorResult(msgspec.Struct):
    """An evaluator's speed and accuracy against plain fp32 ONNX Runtime."""

    evaluator: str
    batch_size: int
    evals_per_second: float
    baseline_evals_per_second: float
    ratio: float
    """The median of the rounds' ratios."""
    policy_kl: float
    value_error: float
    load_seconds: float
    """To check, calibrate, compare and warm a model, with kernels loaded."""


def recent_games(path: Path) -> list[Game]:
    """A run's latest games, enough to calibrate and to measure accuracy."""
    return latest_games(path, _RECENT_POSITIONS, least=2 * _ACCURACY_ROWS)


def bench_evaluator(
    model: bytes, games: Sequence[Game], batch_size: int, seconds: float
) -> EvaluatorResult:
    """`seconds` of CPU time are shared between the two, which take turns."""
    spec = check_model(model)
    batch_size = spec.fixed_batch or batch_size
    exact = open_evaluator(model, EvaluatorSettings(precision="fp32"), -1, batch_size, games)
    open_evaluator(model, EvaluatorSettings(), -1, batch_size, games)  # loads the kernels
    start = time.process_time()
    evaluator = open_evaluator(model, EvaluatorSettings(), -1, batch_size, games)
    load_seconds = time.process_time() - start
    unseen = trial_leaves(games, _ACCURACY_ROWS, seed=2)
    loss = drift(answer(exact, unseen), answer(evaluator, unseen))

    batch = trial_leaves(games, batch_size, seed=3)
    contenders = lambda: evaluator.evaluate(batch, batch_size), _plain_run(model, spec, batch)
    turn = seconds / (2 * ROUNDS)
    rounds = [
        [batch_size * calls_per_second(call, turn, time.process_time) for call in contenders]
        for _ in range(ROUNDS)
    ]
    return EvaluatorResult(
        evaluator.description,
        batch_size,
        statistics.median(ours for ours, _ in rounds),
        statistics.median(plain for _, plain in rounds),
        statistics.median(ours / plain for ours, plain in rounds),
        loss.policy_kl,
        loss.value_error,
        load_seconds,
    )


def _plain_run(model: bytes, spec: ModelSpec, batch: Leaves) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = plane_feeder(spec, len(batch.values))(batch.features)
    return lambda: session.run(OUTPUTS, inputs)
