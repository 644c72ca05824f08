"""A launcher's children together: which are restarted, and when the run has failed."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from kifumill.launch.restarts import USER_MISTAKE
from kifumill.launch.supervisor import Child, stop_together
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.launcher import Trouble, write_troubles
from kifumill_core.system.errors import KifumillError

_REVIEW_SECONDS = 1.0

log = logging.getLogger(__name__)


class Children:
    """The children of `run`. With `needs_learner`, giving up on the learner ends the run."""

    def __init__(self, run: RunFolder, children: Sequence[Child], needs_learner: bool) -> None:
        self._run, self._children, self._needs_learner = run, children, needs_learner
        self._troubles: list[Trouble] = []
        self._written: list[Trouble] | None = None
        self._next_review = 0.0
        self._review()

    def start_those_due(self) -> None:
        """Start each child that is not running and has waited long enough."""
        for child in self._children:
            child.start_when_due()

    def tend(self, on_trial: bool) -> None:
        """Plan a restart for each child that has ended.

        While the run is `on_trial`, just after its start, a user's mistake is raised instead.
        """
        for child in self._children:
            if (status := child.reap()) is None:
                continue
            if status == USER_MISTAKE and on_trial and child.job.role != "rater":
                raise KifumillError(child.last_words)
            if status == USER_MISTAKE:
                log.error("%s: %s", child.name, child.last_words)
            self._note_checkpoint()
            child.plan_restart(status)
            self._review()
        if (self._troubles or self._written != []) and time.monotonic() >= self._next_review:
            self._review()

    @property
    def is_hopeless(self) -> bool:
        """Whether the collector, a learner that is needed, or every worker has been given up."""
        vital = ("collector", "learner") if self._needs_learner else ("collector",)
        workers = [child.given_up for child in self._children if child.job.role == "worker"]
        return any(child.given_up and child.job.role in vital for child in self._children) or (
            bool(workers) and all(workers)
        )

    @property
    def has_played_out(self) -> bool:
        """Whether the workers have run out of start positions, apart from any given up."""
        workers = [child for child in self._children if child.job.role == "worker"]
        return any(each.is_done for each in workers) and all(
            each.is_done or each.given_up for each in workers
        )

    def stop(self) -> None:
        """The collector goes last, so that it takes the workers' last games."""
        stop_together([child for child in self._children if child.job.role != "collector"])
        stop_together([child for child in self._children if child.job.role == "collector"])
        self._review()

    def failures(self) -> list[str]:
        """Why the launcher must not report success."""
        at_the_stop = [child.failure for child in self._children if child.failure]
        return [trouble.message for trouble in self._troubles] + at_the_stop

    def _note_checkpoint(self) -> None:
        with suppress(OSError):
            step = self._run.saved_step()
            for child in self._children:
                child.note_checkpoint(step)

    def _review(self) -> None:
        self._next_review = time.monotonic() + _REVIEW_SECONDS
        self._note_checkpoint()
        self._troubles = [trouble for child in self._children if (trouble := child.trouble())]
        if self._troubles != self._written:
            with suppress(OSError):  # a full disk: the next review tries again
                write_troubles(self._run, self._troubles)
                self._written = self._troubles
