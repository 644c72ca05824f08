"""The check that answers pass before a search takes them."""

from generator.evaluators.interface import Evaluator, reopener_of
from kifumill_core.jit import kernel
from kifumill_core.shogi.leaves import VALUE_SLACK, Leaves
from kifumill_core.system.errors import KifumillError

_LARGEST_LOGIT = 1e6


@kernel
def settle_answers(leaves: Leaves, rows: int) -> bool:
    """Clamp values that rounding left just outside 0 to 1.

    False if a value lies further out, or a logit is of no sane size. NaN is both.
    """
    sound = True
    for index in range(leaves.offsets[rows]):
        sound &= abs(leaves.logits[index]) <= _LARGEST_LOGIT
    for row in range(rows):
        value = leaves.values[row]
        sound &= -VALUE_SLACK <= value <= 1 + VALUE_SLACK
        if value < 0 or value > 1:
            leaves.values[row] = 0 if value < 0 else 1
    return sound


class SoundEvaluator:
    """For a search with one model and nothing to fall back on but a higher precision."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self.description = evaluator, evaluator.description
        self.reads_history = getattr(evaluator, "reads_history", False)

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._evaluator.evaluate(leaves, rows)
        while not settle_answers(leaves, rows):
            if (reopen := reopener_of(self._evaluator)) is None:
                raise KifumillError(
                    "the model returns NaN or values out of range: use one from before it diverged"
                )
            self._evaluator = reopen()
            self.description = self._evaluator.description
            self._evaluator.evaluate(leaves, rows)
