"""The models that a search may use: the newest, and the one before in case the newest fails.

A model that gives NaN is loaded again at a higher precision on a thread of its own, while the one
before plays. One condition guards the models.
"""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from generator.evaluators.interface import Evaluator, model_tag
from generator.evaluators.soundness import settle_answers
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.errors import KifumillError

log = logging.getLogger(__name__)

_KEPT = 2


class Model(NamedTuple):
    """A loaded model, with the `model_tag` by which searches know it."""

    evaluator: Evaluator
    generation: int
    tag: int
    rank: int
    """Higher for a model that was given later."""


class Lineup:
    """With `expects_more`, a search waits for a new model when all have failed. Else it raises."""

    def __init__(
        self, evaluator: Evaluator, generation: int = 0, expects_more: bool = False
    ) -> None:
        self._expects_more = expects_more
        self.in_use = Model(evaluator, generation, model_tag(evaluator, generation), 0)
        """The model that answered the latest batch."""
        self._models = [self.in_use]  # the newest is last
        self._changed = threading.Condition()
        self._swaps = self._reopening = 0
        self._closed, self._last_fault = False, ""

    @property
    def fault(self) -> str:
        """Why there is no model to play with, unless one is on its way."""
        with self._changed:
            return "" if self._models or self._reopening else self._last_fault

    def add(self, evaluator: Evaluator, generation: int, rank: int | None = None) -> None:
        """Use a model from the next batch on, unless its `rank` puts it before another."""
        with self._changed:
            self._swaps += 1
            tag = model_tag(evaluator, generation, self._swaps)
            model = Model(evaluator, generation, tag, self._swaps if rank is None else rank)
            models = sorted([*self._models, model], key=lambda each: each.rank)
            self._models = models[-_KEPT:]
            self._changed.notify_all()
        del models  # freeing the oldest can take a while, so it happens outside the lock

    def current(self) -> Model | None:
        """The model for the next batch. Waits while one may yet come. None once closed."""
        with self._changed:
            while not (self._models or self._closed):
                if not (self._reopening or self._expects_more):
                    raise KifumillError(f"{self._last_fault}: use one from before it diverged")
                self._changed.wait()
            return None if self._closed else self._models[-1]

    def accept(self, model: Model, leaves: Leaves, rows: int) -> bool:
        """Check a model's answers. False if they cannot be used: ask `current` again."""
        if sound := settle_answers(leaves, rows):
            self.in_use = model
        else:
            self._drop(model)
        return sound

    def _drop(self, model: Model) -> None:
        """Take out a model whose answers were unusable. Each of its batches may call this."""
        with self._changed:
            if not any(kept is model for kept in self._models):
                return
            self._models = [kept for kept in self._models if kept is not model]
            name = f"model {model.generation}" if self._expects_more else "the model"
            fault = f"{name} returns NaN or values out of range"
            if (reopen := model.evaluator.reopen) is None:
                self._give_up(fault)
                return
            log.warning("%s on %s: trying a higher precision", fault, model.evaluator.description)
            self._reopening += 1
        task = reopen, model.generation, model.rank, fault
        threading.Thread(target=self._reopen, args=task, name="model reopener", daemon=True).start()

    def close(self) -> None:
        """Make `current` give None."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _reopen(
        self, load: Callable[[], Evaluator], generation: int, rank: int, fault: str
    ) -> None:
        try:
            self.add(load(), generation, rank)
        except Exception as error:
            with self._changed:
                self._give_up(f"{fault}, and fails at a higher precision ({error})")
        finally:
            with self._changed:
                self._reopening -= 1
                self._changed.notify_all()

    def _give_up(self, fault: str) -> None:
        self._last_fault = fault
        if self._models:
            log.error("%s: playing on with model %d", fault, self._models[-1].generation)
        elif self._expects_more:
            log.error("%s: play waits for another model", fault)
