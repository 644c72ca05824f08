"""Whether and when a child that has ended is started again. No clocks or processes here."""

import os
from dataclasses import dataclass

USER_MISTAKE = 2
TRY_AGAIN = os.EX_TEMPFAIL
"""The exit status of a child that the machine stopped for now, as by a full disk."""

FIRST_DELAY = 0.1
LONGEST_DELAY = 30.0
SETTLED_SECONDS = 30.0
"""A child that worked for this long starts with a clean record."""
MOST_FAILURES = 5


@dataclass
class Restarts:
    early_ends: int = 0
    failures: int = 0
    """Early ends that were the child's own doing, not a signal's or the machine's."""

    def delay_after(self, status: int, seconds_at_work: float) -> float | None:
        """Seconds until the next start, or None if another would only fail in the same way."""
        if seconds_at_work >= SETTLED_SECONDS:
            self.early_ends = self.failures = 0
        self.early_ends += 1
        self.failures += status > 0 and status != TRY_AGAIN
        if self.failures >= MOST_FAILURES:
            return None
        return min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(self.early_ends - 1, 16))
