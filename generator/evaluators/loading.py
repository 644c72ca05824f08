"""Turns a model's bytes into a checked, warm evaluator on the device and back end asked for.

Any thread may open an evaluator while another one runs: they share nothing.
"""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import cast

from generator.evaluators.accuracy import Answers, answer, drift, trial_leaves
from generator.evaluators.interface import Evaluator
from generator.evaluators.onnx_cpu import open_fp32, open_int8
from generator.evaluators.onnx_gpu import open_on_gpu
from generator.evaluators.providers import require_libraries
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.errors import KifumillError
from kifumill_core.game import Game
from kifumill_core.leaves import Leaves
from kifumill_core.network.backend import Backend, Precision
from kifumill_core.network.cuda import prepare_gpu
from kifumill_core.network.intake import admit_model, check_answers, one_line

CALIBRATION_ROWS = 64
TRIAL_ROWS = 96
"""Positions on which each model is compared with fp32, drawn apart from the calibration's."""

_LOSSY = ("int8", "fp16")

log = logging.getLogger(__name__)


def check_device(settings: EvaluatorSettings, gpu: int) -> None:
    """Raise if these settings cannot run on this device. It needs no model."""
    precision = chosen_precision(settings, gpu)
    if gpu < 0 and settings.backend == "tensorrt":
        raise KifumillError('evaluator.backend "tensorrt" needs a GPU: give one, or "onnxruntime"')
    if precision not in (("fp32", "int8") if gpu < 0 else ("fp32", "tf32", "fp16")):
        device = "the CPU" if gpu < 0 else "a GPU"
        raise KifumillError(f'evaluator.precision "{precision}" is not for {device}: use "auto"')
    if gpu >= 0:
        prepare_gpu(gpu)
        if precision == "fp32" and settings.backend != "onnxruntime":
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or TensorRT and cuDNN would use TF32
    if settings.backend == "chainer":
        _chainer_backend(gpu, precision, settings.cudnn)
    elif gpu >= 0:
        require_libraries(tensorrt=settings.backend == "tensorrt")


def chosen_precision(settings: EvaluatorSettings, gpu: int) -> str:
    if settings.precision != "auto":
        return settings.precision
    if gpu >= 0:
        return "fp16"
    return "fp32" if settings.backend == "chainer" else "int8"


def open_evaluator(
    model: bytes,
    settings: EvaluatorSettings,
    gpu: int,
    batch_size: int,
    calibration: Sequence[Game] = (),
) -> Evaluator:
    """`calibration` holds recent games, oldest first. Without any, random play stands in.

    A model that int8 or fp16 would change too much runs in fp32. Equal arguments give evaluators
    with equal answers on the CPU.
    """
    check_device(settings, gpu)
    checked = admit_model(model, settings.cpu_threads)

    def open_in(precision: str) -> Evaluator:
        if settings.backend == "chainer":
            return _open_chainer(model, _chainer_backend(gpu, precision, settings.cudnn))
        if gpu >= 0:
            return open_on_gpu(checked, settings, precision, gpu, batch_size)
        if precision == "fp32":
            return open_fp32(checked, batch_size)
        positions = trial_leaves(calibration, CALIBRATION_ROWS, seed=0)
        return open_int8(checked, positions, batch_size, settings.cpu_threads)

    precision = chosen_precision(settings, gpu)
    if precision in _LOSSY:
        trial = trial_leaves(calibration, TRIAL_ROWS, seed=1)
        reference = _sound_answers(open_fp32(checked, batch_size=16), trial)
        try:
            return _if_faithful(functools.partial(open_in, precision), trial, reference, settings)
        except KifumillError as error:
            log.info("this model runs in fp32, not %s: %s", precision, error)
            precision = "fp32"
    evaluator = open_in(precision)
    _sound_answers(evaluator, trial_leaves(calibration, min(batch_size, TRIAL_ROWS), seed=1))
    return evaluator


def _if_faithful(
    open_lossy: Callable[[], Evaluator],
    trial: Leaves,
    reference: Answers,
    settings: EvaluatorSettings,
) -> Evaluator:
    evaluator = open_lossy()
    loss = drift(reference, _sound_answers(evaluator, trial))
    if loss.policy_kl > settings.max_policy_kl or loss.value_error > settings.max_value_error:
        raise KifumillError(f"that would give {loss}")
    log.debug("%s: %s", evaluator.description, loss)
    return evaluator


def _sound_answers(evaluator: Evaluator, trial: Leaves) -> Answers:
    try:
        answers = answer(evaluator, trial)
    except Exception as error:  # the back ends' errors share no base class
        raise KifumillError(
            f"{evaluator.description} failed ({one_line(error)}): "
            "lower worker.batch_size if memory ran out, or run `kifumill doctor`"
        ) from error
    check_answers(answers.logits, answers.values)
    return answers


def _chainer_backend(gpu: int, precision: str, cudnn: bool) -> Backend:
    return Backend.open(gpu, cudnn=cudnn, precision=cast(Precision, precision))


def _open_chainer(model: bytes, backend: Backend) -> Evaluator:
    from kifumill_core.network.inference import ChainerModel  # Chainer is an extra

    return ChainerModel(model, backend)
