"""When the learner's model becomes the run's newest."""

import logging
import threading
import time
from collections.abc import Callable

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import latest_generation, model_record, prune_models, succeed_model
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic

Challenge = Callable[[bytes, bytes], float]
"""Plays our model against theirs, and gives our score from 0 to 1."""

_GAP_SHARE = 5
_REST_PER_MATCH = 4
"""Training goes on for this many times a match's length before the next."""

log = logging.getLogger(__name__)


def publishing_gap(settings: LearnerSettings, offered_step: int) -> int:
    """Steps to the next model: few while the network changes fast, many in a long run."""
    return max(settings.publish_steps, min(offered_step // _GAP_SHARE, settings.max_publish_steps))


class Publisher:
    """Follows random weights and its own models at once. Any other must be beaten in a match."""

    def __init__(
        self,
        run: RunFolder,
        settings: LearnerSettings,
        lineage: str,
        challenge: Challenge | None,
        stop: threading.Event,
    ) -> None:
        self._run, self._settings, self._lineage = run, settings, lineage
        self._challenge, self._stop = challenge, stop
        self._next_match = 0.0

    def offer(self, model: bytes, *, last: bool = False) -> int | None:
        """The model's generation, or None if the newest stays. The last offer does not rest."""
        incumbent = latest_generation(self._run)
        if incumbent is not None and self._must_beat(incumbent):
            self._run.checkpoints.mkdir(exist_ok=True)
            write_atomic(self._run.checkpoints / "challenger.onnx", model)
            if not last and time.monotonic() < self._next_match:
                return None
            if not self._wins(model, incumbent):
                return None
        generation = succeed_model(self._run, incumbent, model, self._lineage)
        prune_models(self._run, self._settings.keep_models)
        return generation

    def _must_beat(self, generation: int) -> bool:
        record = model_record(self._run, generation)
        return record.origin != "random" and record.lineage != self._lineage

    def _wins(self, model: bytes, incumbent: int) -> bool:
        if self._challenge is None:
            return False
        log.info("playing %d games against model %d", self._settings.challenge_games, incumbent)
        started = time.monotonic()
        try:
            score = self._challenge(model, self._run.model(incumbent).read_bytes())
        except (KifumillError, FileNotFoundError) as error:
            log.warning("model %d stays, as the match failed: %s", incumbent, error)
            return False
        finally:
            self._next_match = time.monotonic() + _REST_PER_MATCH * (time.monotonic() - started)
        if self._stop.is_set():
            return False
        won = score > self._settings.challenge_score
        verdict = "is replaced" if won else "stays"
        log.info("the learner scored %.0f%%, so model %d %s", 100 * score, incumbent, verdict)
        return won
