"""What a `relabel` did, and whether its inputs were too damaged for that to count as success."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kifumill.data.relabel.outputs import Counts, Mark, Output, Piece
from kifumill_core.formats.teacher.records import is_too_damaged


@dataclass
class Summary:
    """Of the outputs that this part has a share in."""

    finished: int = 0
    skipped: int = 0
    """Outputs that were finished before."""
    waiting: int = 0
    """Outputs that wait for other parts."""
    counts: Counts = field(default_factory=Counts)
    """Of the finished outputs, of this part's pieces of the waiting ones, and of the damage and
    the unscored positions in the skipped ones."""
    new_positions: int = 0
    """Written by this command, and not before a restart."""
    seconds: float = 0.0
    damaged: list[str] = field(default_factory=list)
    """The inputs for which the command fails."""
    parts_left: list[int] = field(default_factory=list)
    """The other parts that have work to do before the set is whole."""


class Outcome(NamedTuple):
    """What became of one output."""

    output: Output
    own: Counts
    """Of this part's pieces."""
    whole: Counts | None
    """None while it waits for other parts."""


def outcome_of(output: Output, share: Sequence[Piece], mark: Mark) -> Outcome:
    """For a finished output."""
    if len(mark.pieces) != len(output.pieces()):
        return Outcome(output, mark.counts, mark.counts)
    own = Counts.sum(mark.pieces[piece.number].counts for piece in share)
    return Outcome(output, own, mark.counts)


def damaged_inputs(outcomes: Sequence[Outcome]) -> list[str]:
    """Each file is judged alone, and all together. A rerun gives the same verdict."""
    together = _is_too_damaged(Counts.sum(outcome.own for outcome in outcomes))
    alone = [
        output
        for output, own, whole in outcomes
        if _is_too_damaged(own) or (whole and _is_too_damaged(whole))
    ]
    shared = [output for output, own, _ in outcomes if together and own.bad_records]
    return [output.label for output in alone or shared]


def _is_too_damaged(counts: Counts) -> bool:
    sound = counts.positions - counts.children + counts.handicaps
    return counts.unread_bytes > 0 or is_too_damaged(counts.bad_records, sound)
