"""RUN/history/decisions.json: what the learner did each time that the run gained too little.

The learner writes a decision first, and then follows it. So a kill in between changes nothing: the
next start finds a decision that its checkpoint has not followed.
"""

from typing import Literal

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import Course
from kifumill_core.run.ratings import Doubling
from kifumill_core.system.versioned_json import read_stored, write_stored

DECISIONS_FORMAT = 1

Action = Literal["grow", "cut_rate", "warn"]


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """One answer to a doubling that gained too little."""

    time: float
    """Unix time."""
    action: Action
    cause: Doubling
    wanted: float
    """The gain that it fell short of."""
    generation: int
    """The run's newest model at the time."""
    step: int
    positions: int
    """In the run."""
    lineage: str
    """Of the network that was judged."""
    blocks: int
    channels: int
    """With `blocks`, the network's size from here on."""
    course: Course
    """From here on."""

    @property
    def deed(self) -> str:
        """What was done, in a few words."""
        if self.action == "grow":
            return f"grown to {self.blocks}x{self.channels}"
        if self.action == "cut_rate":
            return f"rate cut to {100 * self.course.rate_share:.2g}%"
        return "no action left"

    def __str__(self) -> str:
        reason = f"a doubling of games gained {self.cause.elo:+.0f} Elo, short of {self.wanted:g}"
        return f"{self.deed}, as {reason}"


class _Decisions(msgspec.Struct, frozen=True):
    format: int = DECISIONS_FORMAT
    decisions: tuple[Decision, ...] = ()


def read_decisions(run: RunFolder) -> list[Decision]:
    """Oldest first. Raises KifumillError if the file is damaged."""
    stored = read_stored(run.decisions, _Decisions, DECISIONS_FORMAT, "restore it, or delete it")
    return list(stored.decisions) if stored else []


def add_decision(run: RunFolder, decision: Decision) -> None:
    """Only the holder of the learner's lock may."""
    run.decisions.parent.mkdir(exist_ok=True)
    write_stored(run.decisions, _Decisions(decisions=(*read_decisions(run), decision)))
