"""What a back end is: one library's way to turn an ONNX model into an evaluator.

Throughout, `gpu` is the index of a GPU, or -1 for the CPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from generator.evaluators.interface import Evaluator
from kifumill_core.config.evaluator import Convolutions, EvaluatorSettings, Precision
from kifumill_core.network.onnx.intake import CheckedModel

Form = TypeVar("Form")


class Order(msgspec.Struct, frozen=True):
    """How a model is to be checked, converted and opened."""

    settings: EvaluatorSettings
    """Their back end and precision are named, and never `auto`."""
    gpu: int
    batch_size: int
    """The most positions that the evaluator will usually be given at once."""
    calibration: np.ndarray
    """The positions that set each tensor's range in int8: uint8 (rows, FEATURE_BYTES)."""
    trial: list[np.ndarray]
    """The arrays of the `Leaves` on which the model's answers are checked."""


class Mode(NamedTuple):
    """Settings with which `doctor` and the benchmarks try a back end on a GPU."""

    rank: int
    """Modes are tried in this order, across all back ends. The likeliest in a run are lowest."""
    precision: Precision
    cudnn: bool = False
    convolutions: Convolutions = "fused"


class BackEnd(ABC, Generic[Form]):
    """An entry of `BACK_ENDS`. It has no state, and imports an optional library only to use it."""

    form: type[Form]
    """What `prepare` gives and `open` takes. It must be able to come back from a child process."""
    cpu_precisions: Sequence[Precision] = ()
    """Lowest first. A model that fails at one of them runs at the next."""
    gpu_precisions: Sequence[Precision] = ("fp16", "tf32", "fp32")
    gpu_modes: Sequence[Mode] = ()
    options: Sequence[str] = ()
    """Those of the settings `cudnn` and `convolutions` that it reads."""
    learner_precisions: Sequence[tuple[Precision, str]] = ()
    """If there is a learner of the same name: pairs of a precision and the learner's nearest."""
    is_optional: bool = True
    """False if a plain `kifumill setup` installs it for the CPU."""
    takes_large_models: bool = False
    """Whether `prepare` takes a model whose weights are in its `files`."""
    build_seconds: float = 0.0
    """How long it may take to compile a model for the device, if it does so."""
    precision_limits: str = ""
    """Why `open` may give a higher precision than was ordered, if it ever does."""

    def precisions(self, gpu: int) -> Sequence[Precision]:
        """Lowest first. Empty if it does not run on this kind of device."""
        return self.cpu_precisions if gpu < 0 else self.gpu_precisions

    def offers(self, precision: Precision, gpu: int) -> bool:
        """Whether it has this precision on the device, or for `auto` any."""
        return any(precision in ("auto", each) for each in self.precisions(gpu))

    def variants(self, settings: EvaluatorSettings) -> dict[str, EvaluatorSettings]:
        """By name, each way to run on a GPU that the settings allow. Trials choose among them."""
        return {settings.backend: settings}

    def beats_default(self, model: bytes, settings: EvaluatorSettings) -> bool:
        """Whether `auto` should try it on the CPU before the default back end."""
        return False

    @abstractmethod
    def is_installed(self, gpu: int) -> bool:
        """Whether this machine has what it needs. It is quick, and loads nothing onto a GPU."""

    @abstractmethod
    def check(self, settings: EvaluatorSettings, gpu: int) -> None:
        """Load its libraries. Raises a KifumillError with the fix if these settings cannot run."""

    @abstractmethod
    def prepare(self, order: Order, checked: CheckedModel) -> Form:
        """Convert a model, without using the device.

        Raises a KifumillError if the model cannot run at the order's precision.
        """

    @abstractmethod
    def open(self, order: Order, form: Form) -> Evaluator:
        """Load a converted model onto the device."""
