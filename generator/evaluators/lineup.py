"""The models that self-play may use: the newest, and the one before in case the newest fails.

A model that gives NaN is loaded again at a higher precision on a thread of its own, while the one
before plays. One condition guards the models.
"""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from generator.evaluators.interface import Evaluator, model_tag, reopener_of

log = logging.getLogger(__name__)

_KEPT = 2


class Model(NamedTuple):
    evaluator: Evaluator
    generation: int
    tag: int
    rank: int
    """Higher for a model that was given later."""


class Lineup:
    def __init__(self, evaluator: Evaluator, generation: int) -> None:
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
        with self._changed:
            self._swaps += 1
            tag = model_tag(evaluator, generation, self._swaps)
            model = Model(evaluator, generation, tag, self._swaps if rank is None else rank)
            models = sorted([*self._models, model], key=lambda each: each.rank)
            self._models = models[-_KEPT:]
            self._changed.notify_all()
        del models  # freeing the oldest can take a while, so it happens outside the lock

    def current(self) -> Model | None:
        """Waits while there is none. None once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._models or self._closed)
            return None if self._closed else self._models[-1]

    def drop(self, model: Model) -> None:
        """It gave answers that cannot be used. Each batch that was in flight may say so."""
        with self._changed:
            if not any(kept is model for kept in self._models):
                return
            self._models = [kept for kept in self._models if kept is not model]
            fault = f"model {model.generation} returns NaN or values out of range"
            if (reopen := reopener_of(model.evaluator)) is None:
                self._give_up(fault)
                return
            log.warning("%s on %s: trying a higher precision", fault, model.evaluator.description)
            self._reopening += 1
        task = reopen, model.generation, model.rank, fault
        threading.Thread(target=self._reopen, args=task, name="model reopener", daemon=True).start()

    def close(self) -> None:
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

    def _give_up(self, fault: str) -> None:
        self._last_fault = fault
        if self._models:
            log.error("%s: playing on with model %d", fault, self._models[-1].generation)
        else:
            log.error("%s: play waits for another model", fault)
