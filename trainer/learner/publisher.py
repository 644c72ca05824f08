"""When the learner's model becomes the run's newest.

A match runs on a thread of its own, so training goes on meanwhile. One thread at a time calls in.
"""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.run.learner_history import PublishedModel, append_learner_history
from kifumill_core.run.models import latest_generation, model_record, prune_models, succeed_model
from kifumill_core.run.rollbacks import Rollbacks
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from trainer.learner.checkpoints import LearnerProgress
from trainer.learner.process import LearnerProcess

GatingMatch = Callable[[bytes, bytes], float]
"""Plays our model against theirs, and gives our score from 0 to 1. A stop ends it."""
ModelCheck = Callable[[bytes], None]
"""Raises KifumillError if the model does not answer as the user's module does."""

_GAP_SHARE = 5
_REST_PER_MATCH = 4
"""A match shares the learner's device, so this many times its length passes before the next."""

log = logging.getLogger(__name__)


def publishing_gap(settings: LearnerSettings, offered_step: int) -> int:
    """Steps to the next model: few while the network changes fast, many in a long run."""
    return max(settings.publish_steps, min(offered_step // _GAP_SHARE, settings.max_publish_steps))


class Candidate(NamedTuple):
    """A model that the learner offers."""

    model: bytes
    entry: PublishedModel
    """Its entry in the history. The time and the generation are filled in when it is published."""
    progress: LearnerProgress
    """From the checkpoint that the model was made of."""


class Publisher:
    """Publishes at once if the newest model has random weights or is the learner's own.

    Any other must first be beaten in a match.
    """

    def __init__(
        self, process: LearnerProcess, match: GatingMatch | None, check: ModelCheck | None = None
    ) -> None:
        self._run, self._settings, self._stop = process.run, process.config.learner, process.stop
        self._match, self._check, self._with_space = match, check, process.with_space
        self._thread = ThreadPoolExecutor(1, "gating")
        self._playing: tuple[Candidate, int, Future[bool]] | None = None
        self._next_match, self._rollbacks = 0.0, Rollbacks(process.run)

    @contextmanager
    def open(self) -> Iterator[None]:
        """No match outlives this context: a failure within it sets the stop."""
        with self._thread:
            try:
                yield
            except BaseException:
                self._stop.set()
                raise

    def offer(self, candidate: Candidate, *, last: bool) -> None:
        """Publish the model, or start its match if one is due. The last offer waits for its own."""
        self._refuse_if_wrong(candidate)
        self.tend(wait=last)
        incumbent = latest_generation(self._run)
        if self._rollbacks.pending(candidate.progress.rollbacks) is not None:
            _log_entry(candidate.entry, "not published, as the run has been rolled back")
            return
        if incumbent is None or not self._must_beat(incumbent, candidate):
            self._publish(candidate, incumbent)
            return
        self._with_space(self._keep_challenger, candidate.model)
        _log_entry(candidate.entry, "not published")
        is_warm = candidate.progress.step >= candidate.progress.course.first_match_step
        is_rested = time.monotonic() >= self._next_match
        is_due = not self._stop.is_set() and (last or (is_warm and is_rested))
        if self._match and is_due and not self._playing:
            verdict = self._thread.submit(self._wins, self._match, candidate.model, incumbent)
            self._playing = candidate, incumbent, verdict
            self.tend(wait=last)

    def tend(self, wait: bool = False) -> None:
        """Publish the winner of a match that has ended, or with `wait` of one that is under way."""
        if self._playing:
            candidate, incumbent, verdict = self._playing
            if wait or verdict.done():
                self._playing = None
                if verdict.result():
                    self._publish(candidate, incumbent)

    def _refuse_if_wrong(self, candidate: Candidate) -> None:
        try:
            if self._check:
                self._check(candidate.model)
        except KifumillError as error:
            raise KifumillError(
                f"step {candidate.progress.step} is saved, but its model is not published "
                f"({error}): make the module's answers depend only on its inputs and state_dict"
            ) from None

    def _must_beat(self, generation: int, candidate: Candidate) -> bool:
        record, ours = model_record(self._run, generation), candidate.progress
        is_kin = record.source is not None and record.source.sha256 == ours.kin
        return record.origin != "random" and record.lineage != ours.lineage and not is_kin

    def _keep_challenger(self, model: bytes) -> None:
        self._run.checkpoints.mkdir(exist_ok=True)
        write_atomic(self._run.checkpoints / "challenger.onnx", model)

    def _publish(self, candidate: Candidate, incumbent: int | None) -> None:
        run, model = self._run, candidate.model
        lineage, descent = candidate.progress.lineage, candidate.progress.descent
        generation = self._with_space(succeed_model, run, incumbent, model, lineage, descent)
        if generation is None:
            _log_entry(candidate.entry, "not published")
            return
        entry = msgspec.structs.replace(candidate.entry, time=time.time(), generation=generation)
        self._with_space(prune_models, run, self._settings.keep_models)
        self._with_space(append_learner_history, run, entry)
        _log_entry(entry, f"model {generation}")

    def _wins(self, match: GatingMatch, model: bytes, incumbent: int) -> bool:
        log.info("playing %d games against model %d", self._settings.challenge_games, incumbent)
        started = time.monotonic()
        try:
            score = match(model, self._run.model(incumbent).read_bytes())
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


def _log_entry(entry: PublishedModel, fate: str) -> None:
    held_out, test = entry.held_out or "not known yet", f"; test {entry.test}" if entry.test else ""
    log.info(
        "step %d, %s: training loss %s; held-out loss %s%s",
        *(entry.step, fate, entry.training, held_out, test),
    )
