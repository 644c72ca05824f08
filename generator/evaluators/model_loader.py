"""Loads and warms models on a thread of its own, so that play goes on meanwhile.

One thread calls `offer` and `take`. The loading thread hands its result over in a Future.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, wait

from generator.evaluators.interface import Evaluator
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.threads import in_background

log = logging.getLogger(__name__)


class ModelLoader:
    """Turns models into evaluators in the background, while the last one plays on."""

    def __init__(self, load: Callable[[bytes], Evaluator]) -> None:
        self._load = load
        self._next: tuple[bytes, int] | None = None
        self._loading: tuple[Future[Evaluator], int] | None = None
        self._has_loaded = False

    @property
    def busy(self) -> bool:
        """Whether there is a model that `take` has yet to give or skip."""
        return self._loading is not None

    def offer(self, model: bytes, generation: int) -> None:
        """Load this model next, in place of any that has not begun to load."""
        self._next = model, generation
        self._start_next()

    def take(self) -> tuple[Evaluator, int] | None:
        """A model that has become ready. One that fails is skipped, unless it is the first."""
        if self._loading is None or not self._loading[0].done():
            return None
        (result, generation), self._loading = self._loading, None
        self._start_next()
        if (error := result.exception()) is not None and self._has_loaded:
            log.error("model %d did not load, so the one before plays on: %s", generation, error)
            return None
        if isinstance(error, KifumillError):
            raise KifumillError(f"model {generation} from the trainer: {error}")
        evaluator = result.result()
        self._has_loaded = True
        return evaluator, generation

    def settle(self, timeout: float) -> None:
        """Wait for a load to end. Python can abort if it exits with a thread in ONNX Runtime."""
        if self._loading is not None:
            wait([self._loading[0]], timeout)

    def _start_next(self) -> None:
        if self._loading is not None or self._next is None:
            return
        (model, generation), self._next = self._next, None
        # Not a thread pool, since a stop must not wait for a TensorRT build.
        self._loading = in_background("model loader", self._load, model), generation
