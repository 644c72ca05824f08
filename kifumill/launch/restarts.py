"""Whether and when a child that has ended is started again. No clocks or processes here."""

import os
import signal
from dataclasses import dataclass

USER_MISTAKE = 2
DONE = 3
"""The exit status of a worker that has no start position left to play."""
TRY_AGAIN = os.EX_TEMPFAIL
"""The exit status of a child that the machine stopped for now, as by a full disk."""

FIRST_DELAY = 0.1
LONGEST_DELAY = 30.0
SETTLED_SECONDS = 30.0
"""A child that worked for this long starts with a clean record."""
MOST_FAILURES = 5
_LEARNER_KILLS = 3
"""A learner that is killed this often is in trouble. Fewer kills may be an operator's doing."""
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


def is_failure(status: int) -> bool:
    """Whether an end was the child's own doing, and not another process's or the machine's."""
    return -status in _CRASHES or (status > 0 and status not in (TRY_AGAIN, DONE))


@dataclass
class Restarts:
    """One child's record of ends that came too soon."""

    early_ends: int = 0
    failures: int = 0
    kills: int = 0

    def delay_after(self, status: int, seconds_at_work: float) -> float | None:
        """Seconds until the next start, or None if another would only fail in the same way."""
        self.note_work(seconds_at_work)
        self.early_ends += 1
        self.failures += is_failure(status)
        self.kills += status < 0 and not is_failure(status)
        if self.is_hopeless:
            return None
        return min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(self.early_ends - 1, 16))

    def note_work(self, seconds: float) -> None:
        """The child has now been running for `seconds`."""
        if seconds >= SETTLED_SECONDS:
            self.early_ends = self.failures = self.kills = 0

    @property
    def deaths(self) -> int:
        return self.failures + self.kills

    @property
    def is_troubled(self) -> bool:
        """Whether `status` warns of it, and a run that ended now would have failed."""
        return self.deaths >= MOST_FAILURES

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= MOST_FAILURES


@dataclass
class LearnerRestarts(Restarts):
    """Only a new checkpoint clears a learner's record.

    Running for a long time does not, because a learner that is killed for want of memory may first
    have loaded games for many minutes.
    """

    saved_step: int = 0

    def note_work(self, seconds: float) -> None:
        if seconds >= SETTLED_SECONDS:
            self.early_ends = 0

    def note_checkpoint(self, step: int) -> None:
        """`step` is that of the run's newest checkpoint."""
        if step > self.saved_step:
            self.early_ends = self.failures = self.kills = 0
        self.saved_step = step

    @property
    def is_troubled(self) -> bool:
        return self.failures > 0 or self.kills >= _LEARNER_KILLS

    @property
    def is_hopeless(self) -> bool:
        return self.deaths >= MOST_FAILURES
