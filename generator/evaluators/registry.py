"""Turns a model's bytes into a checked, warm evaluator on the device and back end asked for.

Any thread may open an evaluator while another one runs.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from generator.evaluators.accuracy import drift, sound_answers, trial_leaves
from generator.evaluators.choice.candidates import candidates, is_open, triton_installed
from generator.evaluators.choice.verdicts import choose
from generator.evaluators.interface import Evaluator
from generator.evaluators.onnx.cpu import open_fp32, open_on_cpu
from generator.evaluators.onnx.gpu import open_on_gpu
from generator.evaluators.onnx.providers import require_libraries
from generator.evaluators.preparation import LOSSY, Order, Prepared, prepare, prepare_in_child
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.jit.wide import has_pair_products, has_wide_registers
from kifumill_core.network.chainer.device import ChainerDevice, Precision
from kifumill_core.network.cpu.forward import CompiledModel
from kifumill_core.network.onnx.graph import is_exported_here
from kifumill_core.network.onnx.intake import admit_model
from kifumill_core.network.onnx.trial import CHILD_BYTES
from kifumill_core.records.game import Game
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.cuda import prepare_gpu, require_torch
from kifumill_core.system.errors import KifumillError, is_out_of_memory

CALIBRATION_ROWS = 64
TRIAL_ROWS = 96
"""Positions on which each model is compared with fp32, drawn apart from the calibration's."""

_VNNI_MOST_BYTES = 2 << 20
"""With VNNI, ONNX Runtime's int8 gains on our kernels as models grow, and draws level at 4x64."""
_NEXT_PRECISION = {"int8": "fp32", "int16": "fp32", "fp16": "tf32", "tf32": "fp32"}

log = logging.getLogger(__name__)


def check_device(settings: EvaluatorSettings, gpu: int) -> None:
    """Raise if these settings cannot run on this device. It needs no model."""
    precision = chosen_precision(settings, gpu)
    if settings.backend == "numba" or precision == "int16":
        if gpu >= 0 or not has_pair_products():
            raise KifumillError('the back end "numba" needs a CPU with AVX2: use "auto"')
        return
    if gpu < 0 and settings.backend == "tensorrt":
        raise KifumillError('evaluator.backend "tensorrt" needs a GPU: give one, or "onnxruntime"')
    if gpu < 0 and precision not in ("fp32", "int8"):
        raise KifumillError(f'evaluator.precision "{precision}" is not for the CPU: use "auto"')
    if precision == "int8":
        settings = _for_int8(settings, gpu)
    if gpu >= 0:
        prepare_gpu(gpu)
    if gpu >= 0 and settings.backend == "auto":
        candidates(settings, gpu)
    elif settings.backend == "chainer":
        _chainer_device(gpu, precision, settings.cudnn)
    elif settings.backend == "torch":
        require_torch(gpu)
        if gpu >= 0 and settings.convolutions == "triton" and not triton_installed():
            raise KifumillError("Triton is not installed: run `kifumill setup --gpu --torch`")
    elif gpu >= 0:
        require_libraries(tensorrt=settings.backend == "tensorrt")


def _for_int8(settings: EvaluatorSettings, gpu: int) -> EvaluatorSettings:
    """Each device has one way to run in int8. Raises if the settings name another."""
    way = {"backend": "onnxruntime"} if gpu < 0 else {"backend": "torch", "convolutions": "triton"}
    for key, needed in way.items():
        if (named := getattr(settings, key)) not in ("auto", needed):
            raise KifumillError(
                f'evaluator.precision "int8" on {"the CPU" if gpu < 0 else "a GPU"} needs '
                f'evaluator.{key} "{needed}", not "{named}"'
            )
    return replace(settings, **way)


def chosen_precision(settings: EvaluatorSettings, gpu: int) -> str:
    """The precision to try first, with `auto` resolved for this device and any model."""
    if settings.precision != "auto":
        return settings.precision
    if gpu >= 0:
        return "fp16"
    return {"auto": "int8", "onnxruntime": "int8", "numba": "int16"}.get(settings.backend, "fp32")


def open_evaluator(
    model: bytes,
    settings: EvaluatorSettings,
    gpu: int,
    batch_size: int,
    calibration: Sequence[Game] = (),
    *,
    beside_play: bool = False,
) -> Evaluator:
    """`calibration` holds recent games, oldest first. Without any, random play stands in.

    A model that fails at one precision runs at the next higher, with a warning. `beside_play` keeps
    the work off this process's GIL. Equal arguments give evaluators with equal answers on the CPU.
    """
    check_device(settings, gpu)
    if settings.precision == "int8":
        settings = _for_int8(settings, gpu)
    elif gpu >= 0 and is_open(settings):
        settings = choose(model, settings, gpu, batch_size)
        check_device(settings, gpu)
    request = _Request(model, settings, gpu, batch_size, calibration, beside_play)
    may_compile = gpu < 0 and settings.cpu_threads == 1 and has_pair_products()
    is_faster = len(model) <= _VNNI_MOST_BYTES or not has_wide_registers()
    if _is_automatic(settings) and may_compile and is_faster and is_exported_here(model):
        return _open_from(request, "int16")
    return _open_from(request, chosen_precision(settings, gpu))


def _is_automatic(settings: EvaluatorSettings) -> bool:
    return settings.backend == settings.precision == "auto"


class _Request(NamedTuple):
    model: bytes
    settings: EvaluatorSettings
    gpu: int
    batch_size: int
    calibration: Sequence[Game]
    beside_play: bool


class _PrecisionError(KifumillError):
    """The model is sound, and may yet run at a higher precision."""


def _open_from(request: _Request, precision: str, cause: str = "") -> Evaluator:
    """At this precision or the lowest above it that works. `cause` is why a lower one did not."""
    higher = _next_precision(precision, request.gpu)
    try:
        evaluator: Any = _open_at(request, precision)
    except _PrecisionError as error:
        if precision == "int16" and _is_automatic(request.settings):
            log.debug("not int16: %s", error)
            return _open_from(request, "int8")
        if higher is None:
            raise KifumillError(str(error)) from None
        return _open_from(request, higher, cause or f"not {precision}: {error}")
    in_use = evaluator.description.rpartition(" ")[2]
    if in_use != precision == request.settings.precision:
        cause = f"not {precision}: Chainer has fp16 only with cuDNN, and TF32 only from Ampere on"
    if cause:
        evaluator.fallback = f"runs in {in_use}, {cause}"
        log.warning("this model %s", evaluator.fallback)
    if higher := _next_precision(in_use, request.gpu):
        overflow = f"not {in_use}: that gave NaN or values out of range in play"
        evaluator.reopen = functools.partial(_open_from, request, higher, overflow)
    return evaluator


def _next_precision(precision: str, gpu: int) -> str | None:
    return "fp16" if precision == "int8" and gpu >= 0 else _NEXT_PRECISION.get(precision)


def _open_at(request: _Request, precision: str) -> Evaluator:
    model, settings, gpu, batch_size, games, beside_play = request
    rows = TRIAL_ROWS if precision in LOSSY else min(batch_size, TRIAL_ROWS)
    trial = trial_leaves(games, rows, seed=1)
    calibration = trial_leaves(games, CALIBRATION_ROWS, seed=0) if precision == "int8" else ()
    order = Order(settings, precision, gpu, batch_size, list(trial), list(calibration))
    if beside_play and len(model) > CHILD_BYTES:
        prepared = prepare_in_child(order, model)
    elif settings.backend not in ("chainer", "torch") and precision == "fp32" and gpu < 0:
        exact = open_fp32(admit_model(model, settings.cpu_threads), batch_size)
        sound_answers(exact, trial)
        return exact
    else:
        prepared = prepare(order, model)
    try:
        return _if_faithful(_open_prepared(order, prepared), prepared, trial, settings)
    except Exception as error:  # the back ends' errors share no base class
        if is_out_of_memory(error):  # a higher precision would need more still
            raise KifumillError(
                f"{'the CPU' if gpu < 0 else f'GPU {gpu}'} is out of memory for batches of "
                f"{batch_size:,}: lower worker.batch_size, or end what else is using it"
            ) from None
        if isinstance(error, KifumillError):
            raise _PrecisionError(str(error)) from None
        raise


def _open_prepared(order: Order, prepared: Prepared) -> Evaluator:
    settings, precision, gpu = order.settings, order.precision, order.gpu
    if prepared.refusal:
        raise KifumillError(prepared.refusal)
    if precision == "int16":
        return CompiledModel(prepared.arrays)
    if settings.backend == "chainer":
        from generator.evaluators import chainer

        kind = chainer.ChainerModel if gpu < 0 else chainer.ChainerModelOnGpu
        return kind(prepared.arrays, _chainer_device(gpu, precision, settings.cudnn))
    if prepared.plan:
        from generator.evaluators.torch.evaluator import open_with_torch  # and so is PyTorch

        weights = prepared.arrays["weights"]
        return open_with_torch(prepared.plan, weights, settings, precision, gpu, order.batch_size)
    if gpu >= 0:
        return open_on_gpu(prepared.graph, settings, precision, gpu)
    graph, stem, threads = prepared.graph, prepared.arrays, settings.cpu_threads
    return open_on_cpu(graph, stem, prepared.spec, precision, order.batch_size, threads)


def _if_faithful(
    evaluator: Evaluator, prepared: Prepared, trial: Leaves, settings: EvaluatorSettings
) -> Evaluator:
    answers = sound_answers(evaluator, trial)
    if reference := prepared.reference_answers():
        loss = drift(reference, answers)
        if not loss.is_within(settings):
            raise KifumillError(f"that would give {loss}")
        log.debug("%s: %s", evaluator.description, loss)
    return evaluator


def _chainer_device(gpu: int, precision: str, cudnn: bool) -> ChainerDevice:
    """Only a variable that the learner would inherit stops cuDNN's TF32, so fp32 is Winograd's."""
    return ChainerDevice.open(gpu, cudnn and precision != "fp32", cast(Precision, precision))
