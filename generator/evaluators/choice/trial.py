"""One candidate's trial: its speed, and whether it answers as the CPU does.

It runs in a child, because a CUDA fault spoils its process, and a library that loses would keep its
memory on the GPU.
"""

import msgspec
import numpy as np

from generator.evaluators.accuracy import Answers, Drift, answer, drift, pick_rows, trial_leaves
from generator.evaluators.host import HostEvaluator
from generator.evaluators.table import BACK_ENDS
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.network.onnx.intake import admit_model
from kifumill_core.network.onnx.model_file import LargeModel, Model
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.cores import usable_cores
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildCrashError, ChildTimeoutError, ask_child

CHILD = "generator.evaluators.choice.trial_child"
SECONDS = 240.0
"""After this long a candidate counts as hung, unless its back end must first compile the model."""
_COMPARED_ROWS = 64
_MOST_THREADS = 8
_LOGIT_SPREAD, _VALUE_SPREAD, _MOST_GAIN = 1.0, 0.1, 100.0


class Trial(msgspec.Struct, frozen=True):
    """What a child is to do."""

    settings: EvaluatorSettings
    gpu: int
    batch: list[np.ndarray]
    """The columns of a full batch of `Leaves`."""
    large: LargeModel | None = None
    """The model, if it does not travel as bytes beside the trial."""


class Outcome(msgspec.Struct, frozen=True):
    """What a child found."""

    rate: float
    """Evaluations a second."""
    logits: np.ndarray
    """Its answers to the trial's batch, as the arrays of these names in `Leaves`."""
    values: np.ndarray


class Judge:
    """Tries candidates on one model, at one batch size."""

    def __init__(self, model: Model, gpu: int, batch_size: int) -> None:
        """Raises if the model is of no use anywhere."""
        self._model, self._gpu = model, gpu
        self._batch = trial_leaves((), batch_size, seed=2)
        self._rows = np.unique(np.linspace(0, batch_size - 1, _COMPARED_ROWS).astype(int))
        checked = admit_model(model, min(_MOST_THREADS, usable_cores()))
        exact = HostEvaluator(checked.session, checked.spec)
        self._wanted = answer(exact, pick_rows(self._batch, self._rows))

    def rate(self, settings: EvaluatorSettings) -> float:
        """Evaluations a second. Raises if the candidate fails, crashes, hangs or disagrees."""
        model = self._model
        data, large = (model, None) if isinstance(model, bytes) else (b"", model)
        trial = Trial(settings, self._gpu, list(self._batch), large)
        try:
            outcome = ask_child(CHILD, trial, data, Outcome, seconds=time_limit(settings))
        except ChildCrashError as error:
            raise KifumillError(f"it crashed ({error})") from None
        except ChildTimeoutError as error:
            raise KifumillError(f"it hung: {error}") from None
        answered = Leaves(*self._batch[:3], outcome.logits, outcome.values)
        loss = magnified_drift(self._wanted, Answers.of(pick_rows(answered, self._rows)))
        if not loss.is_within(settings):
            raise KifumillError(f"it disagrees with the CPU ({loss})")
        return outcome.rate


def time_limit(settings: EvaluatorSettings) -> float:
    """The seconds that a candidate's trial may take."""
    return max(SECONDS, BACK_ENDS[settings.backend].build_seconds)


def magnified_drift(wanted: Answers, found: Answers) -> Drift:
    """As `drift`, once both are spread as widely as a trained network's answers.

    A run's first model says nearly the same of every move and position, so even a back end that
    ignored its input would pass.
    """

    def gain(numbers: np.ndarray, spread: float) -> float:
        return max(1.0, spread / max(float(numbers.std()), spread / _MOST_GAIN))

    logit_gain, value_gain = gain(wanted.logits, _LOGIT_SPREAD), gain(wanted.values, _VALUE_SPREAD)
    middle = wanted.values.mean()

    def magnified(answers: Answers) -> Answers:
        values = np.clip(0.5 + (answers.values - middle) * value_gain, 0, 1)
        return Answers(answers.offsets, answers.logits * logit_gain, values)

    return drift(magnified(wanted), magnified(found))
