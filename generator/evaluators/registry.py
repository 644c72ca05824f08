"""Turns a model into a checked, warm evaluator on the device and back end asked for.

Any thread may open an evaluator while another one runs.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from generator.evaluators.accuracy import Answers, drift, sound_answers, trial_leaves
from generator.evaluators.back_end import Order
from generator.evaluators.choice.candidates import candidates
from generator.evaluators.choice.verdicts import choose
from generator.evaluators.interface import Evaluator
from generator.evaluators.preparation import LOSSY, prepare, prepare_in_child
from generator.evaluators.table import BACK_ENDS, DEFAULT
from kifumill_core.config.evaluator import EvaluatorSettings, Precision
from kifumill_core.network.onnx.model_file import LargeModel, Model
from kifumill_core.network.onnx.trial import CHILD_BYTES
from kifumill_core.records.game import Game
from kifumill_core.shogi.leaves import new_leaves
from kifumill_core.system.cuda import prepare_gpu
from kifumill_core.system.errors import KifumillError, is_out_of_memory

CALIBRATION_ROWS = 64
TRIAL_ROWS = 96
"""Positions on which each model is compared with fp32, drawn apart from the calibration's."""
_LARGE_TRIAL_ROWS = 8
"""For a large model, which takes a CPU seconds for each position."""

log = logging.getLogger(__name__)


def check_device(settings: EvaluatorSettings, gpu: int) -> None:
    """Raise if these settings cannot run on this device. It needs no model."""
    settings, _ = _narrowed(settings, gpu)
    if gpu >= 0:
        prepare_gpu(gpu)
    if settings.backend == "auto":
        candidates(settings, gpu)
    else:
        BACK_ENDS[settings.backend].check(_with_precision(settings, gpu), gpu)


def open_evaluator(
    model: Model,
    settings: EvaluatorSettings,
    gpu: int,
    batch_size: int,
    calibration: Sequence[Game] = (),
    *,
    beside_play: bool = False,
) -> Evaluator:
    """An evaluator of an ONNX model on the GPU of index `gpu`, or for -1 on the CPU.

    A model that fails at one precision runs at the next higher, with a warning. `calibration` holds
    recent games, oldest first, on which it is tried. Without any, random play stands in.
    `beside_play` keeps the work off this process's GIL. Equal arguments give evaluators with equal
    answers on the CPU.
    """
    check_device(settings, gpu)
    request = _Request(model, settings.precision, gpu, batch_size, calibration, beside_play)
    if gpu < 0 and settings.backend == settings.precision == "auto" and isinstance(model, bytes):
        for name, back_end in BACK_ENDS.items():
            if back_end.beats_default(model, settings) and back_end.is_installed(gpu):
                try:
                    return _open_at(request, _with_precision(replace(settings, backend=name), gpu))
                except _PrecisionError as error:
                    log.debug("not %s: %s", name, error)
    settings, needs_trials = _narrowed(settings, gpu)
    if needs_trials:
        settings = choose(model, settings, gpu, batch_size)
        check_device(settings, gpu)
    return _open_from(request, _with_precision(settings, gpu))


def _narrowed(settings: EvaluatorSettings, gpu: int) -> tuple[EvaluatorSettings, bool]:
    """The settings with the back end named if that takes no trials, and whether any are needed."""
    backend, precision = settings.backend, settings.precision
    device = "a GPU" if gpu >= 0 else "the CPU"
    able = [name for name, back_end in BACK_ENDS.items() if back_end.offers(precision, gpu)]
    if not able:
        raise KifumillError(f'evaluator.precision "{precision}" is not for {device}: use "auto"')
    if backend == "auto":
        if gpu >= 0 and len(able) > 1:
            return settings, True
        settings = replace(settings, backend=DEFAULT if DEFAULT in able else able[0])
    elif not BACK_ENDS[backend].precisions(gpu):
        raise KifumillError(f'evaluator.backend "{backend}" is not for {device}: use "auto"')
    elif backend not in able:
        names = " or ".join(f'"{name}"' for name in able)
        raise KifumillError(
            f'evaluator.precision "{precision}" on {device} needs evaluator.backend {names}, '
            f'not "{backend}"'
        )
    only, *others = BACK_ENDS[settings.backend].variants(settings).values()
    return (settings, gpu >= 0) if others else (only, False)


def _with_precision(settings: EvaluatorSettings, gpu: int) -> EvaluatorSettings:
    """Fills in the precision `auto`: fp16 on a GPU, and the back end's lowest on the CPU."""
    if settings.precision != "auto":
        return settings
    lowest = BACK_ENDS[settings.backend].precisions(gpu)[0]
    return replace(settings, precision=lowest if gpu < 0 else "fp16")


def _next_higher(settings: EvaluatorSettings, precision: str, gpu: int) -> EvaluatorSettings | None:
    """What to try when a model has failed at `precision`. None if that is fp32."""
    if precision == "fp32":
        return None
    offered = BACK_ENDS[settings.backend].precisions(gpu)
    if higher := offered[offered.index(precision) + 1 :]:
        return replace(settings, precision=higher[0])
    return replace(settings, backend=DEFAULT, precision="fp32")


class _Request(NamedTuple):
    """The arguments of `open_evaluator` that stay the same at each precision that is tried."""

    model: Model
    asked_precision: Precision
    gpu: int
    batch_size: int
    games: Sequence[Game]
    beside_play: bool


class _PrecisionError(KifumillError):
    """The model is sound, and may yet run at a higher precision."""


def _open_from(request: _Request, settings: EvaluatorSettings, cause: str = "") -> Evaluator:
    """At the settings' precision or the lowest above it that works.

    `cause` says why a lower one was given up, if one was.
    """
    precision = settings.precision
    try:
        evaluator = _open_at(request, settings)
    except _PrecisionError as error:
        if (higher := _next_higher(settings, precision, request.gpu)) is None:
            raise KifumillError(str(error)) from None
        return _open_from(request, higher, cause or f"not {precision}: {error}")
    if evaluator.precision != precision == request.asked_precision:
        cause = f"not {precision}: {BACK_ENDS[settings.backend].precision_limits}"
    if cause:
        evaluator.fallback = f"runs in {evaluator.precision}, {cause}"
        log.warning("this model %s", evaluator.fallback)
    return evaluator


def _open_at(request: _Request, settings: EvaluatorSettings) -> Evaluator:
    """Raises a _PrecisionError if the model cannot be converted, or its answers then drift."""
    model, _, gpu, batch_size, games, beside_play = request
    rows = TRIAL_ROWS if settings.precision in LOSSY else min(batch_size, TRIAL_ROWS)
    if isinstance(model, LargeModel):
        rows = min(rows, _LARGE_TRIAL_ROWS)
        if not BACK_ENDS[settings.backend].takes_large_models:
            raise KifumillError(
                f'the model is too large for evaluator.backend "{settings.backend}": use "auto"'
            )
    trial = trial_leaves(games, rows, seed=1)
    is_int8 = settings.precision == "int8"
    calibration = trial_leaves(games, CALIBRATION_ROWS, seed=0) if is_int8 else new_leaves(0)
    order = Order(settings, gpu, batch_size, calibration.features, list(trial))
    if beside_play and isinstance(model, bytes) and len(model) > CHILD_BYTES:
        prepared = prepare_in_child(order, model)
    else:
        prepared = prepare(order, model)
    try:
        if prepared.refusal:
            raise KifumillError(prepared.refusal)
        evaluator = BACK_ENDS[settings.backend].open(order, prepared.form)
        answers = sound_answers(evaluator, trial)
    except Exception as error:  # the back ends' errors share no base class
        if is_out_of_memory(error):  # a higher precision would need more still
            raise KifumillError(
                f"{'the CPU' if gpu < 0 else f'GPU {gpu}'} is out of memory for batches of "
                f"{batch_size:,}: lower worker.batch_size, or end what else is using it"
            ) from None
        if isinstance(error, KifumillError):
            raise _PrecisionError(str(error)) from None
        raise
    if isinstance(model, LargeModel):
        model.files.check_unchanged()
    if prepared.reference:
        if not (loss := drift(Answers(*prepared.reference), answers)).is_within(settings):
            raise _PrecisionError(f"that would give {loss}")
        log.debug("%s: %s", evaluator.description, loss)
    in_use = evaluator.precision = evaluator.precision or settings.precision
    if higher := _next_higher(settings, in_use, gpu):
        overflow = f"not {in_use}: that gave NaN or values out of range in play"
        evaluator.reopen = functools.partial(_open_from, request, higher, overflow)
    return evaluator
