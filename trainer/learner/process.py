"""What surrounds learning: the lock on the run, the heartbeat, and waiting out a full disk."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from kifumill_core.config import Config
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.learner import LearnerReport, write_learner_report
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import remove_drafts, try_lock
from kifumill_core.system.pauses import Pause, wait_for_room
from kifumill_core.system.threads import repeating

Result = TypeVar("Result")

_REPORT_SECONDS = 1.0
_LOCK_SECONDS = 0.2
"""`status` takes the lock for an instant, to see whether a learner lives."""


@dataclass
class LearnerProcess:
    """What all the parts of one learner's process share."""

    run: RunFolder
    config: Config
    stop: threading.Event
    """Any part may set it, and all of them then finish."""
    report: LearnerReport = field(default_factory=LearnerReport)
    """What `status` shows. The parts change it, and `sole_learner` writes it to the run."""

    @contextmanager
    def sole_learner(self) -> Iterator[None]:
        """Hold the learner's lock, and rewrite its report from a thread meanwhile."""
        run, report = self.run, self.report
        if (lock := self.with_space(try_lock, run.learner_lock, _LOCK_SECONDS)) is None:
            raise KifumillError(f"another learner is working on {run.path}: stop it first")
        with lock:
            self.with_space(RunFolder.create, run.path)  # the user may have moved folders away
            remove_drafts(run.checkpoints)
            for draft in run.status.glob(".learner.json.*.tmp"):
                draft.unlink()
            try:
                beat = partial(write_learner_report, run, report)
                with repeating("learner report", _REPORT_SECONDS, beat):
                    yield
            finally:
                report.state = "stopped"
                write_learner_report(run, report)

    def with_space(self, write: Callable[..., Result], *arguments: object) -> Result:
        """Call `write` until the disk has room for it. Meanwhile the report says "paused"."""
        report, state = self.report, self.report.state

        def tell(reason: str) -> None:
            report.state, report.message = "paused" if reason else state, reason

        return wait_for_room(partial(write, *arguments), Pause("learning", tell), self.stop)
