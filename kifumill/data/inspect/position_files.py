"""Examining a file whose records have one size and hold one position."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill.data.inspect.sampling import Sampler
from kifumill.data.inspect.sources import Source
from kifumill.data.inspect.tally import BATCH_ROWS, Positions, Tally
from kifumill_core.formats.teacher.records import (
    DUAL_LABEL,
    NO_WINNER,
    TRIAL_RECORDS,
    Checked,
    PositionFormat,
    Records,
    require_mostly_legal,
)
from kifumill_core.formats.teacher.screening import CAUSES, ILLEGAL_MOVE, MATES, NO_RESULT, SOUND
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.system.errors import KifumillError

STRETCH_RECORDS = 512
_CAUSES = CAUSES | {ILLEGAL_MOVE: "its move is illegal"}

Numbers = NDArray[np.int64]


def examine_positions(
    source: Source, known: PositionFormat, sampler: Sampler, tally: Tally
) -> None:
    first = known.whole_records(source.head)[:TRIAL_RECORDS]
    if dual_label := known.is_dual_label(first):
        tally.note(f"{source.label}: {DUAL_LABEL}.")
    elif known.has("move"):
        _note_old_moves(source.label, _checked(known, first, False), tally)
    stretches = _Stretches(source, known.record_bytes, sampler)
    for data, numbers in stretches.batches():
        _examine(known, known.whole_records(data), numbers, dual_label, tally)
    if rest := stretches.size % known.record_bytes:
        cause = f"the file is truncated, {rest} bytes into this record"
        tally.damage.add_records("ending", cause, [stretches.size // known.record_bytes + 1])
        tally.damage.unread_bytes += rest


class _Stretches:
    """Reads those that the sampler takes. A plain file is not read in between."""

    def __init__(self, source: Source, record_bytes: int, sampler: Sampler) -> None:
        self._source, self._record_bytes, self._sampler = source, record_bytes, sampler
        self.size = 0
        """The bytes read or passed over so far."""

    def batches(self) -> Iterator[tuple[bytes, Numbers]]:
        """Whole records, and the number of each in the file, from 1."""
        parts, numbers = [], []
        while data := self._next():
            first = (self.size - len(data)) // self._record_bytes + 1
            parts.append(data)
            numbers.append(np.arange(first, first + len(data) // self._record_bytes))
            if len(parts) == BATCH_ROWS // STRETCH_RECORDS:
                yield b"".join(parts), np.concatenate(numbers)
                parts, numbers = [], []
        if parts:
            yield b"".join(parts), np.concatenate(numbers)

    def _next(self) -> bytes:
        if self.size % self._record_bytes:  # the end was reached, though the file may have grown
            return b""
        stretch = STRETCH_RECORDS * self._record_bytes
        if wanted := self._sampler.gap * stretch:
            self._count(passed := self._source.skip(wanted), stretch)
            if passed < wanted:
                return b""
        self._count(len(data := self._source.stream.read(stretch)), stretch)
        return data

    def _count(self, size: int, stretch: int) -> None:
        self.size += size
        if records := size // self._record_bytes:
            self._sampler.count(records, records, stretches=-(-records // STRETCH_RECORDS))


def _checked(known: PositionFormat, records: Records, dual_label: bool) -> Checked:
    """As the other commands check them, except that a bad result hides no other fault."""
    if not known.has_labels:
        verdicts, boards, _ = known.judge(records)
        values = np.full(len(records), np.nan, np.float32)
        winners = np.full(len(records), NO_WINNER, np.uint8)
        return Checked(verdicts, boards, known.moves(records), values, winners)
    checked = known.check(records, known.scale, dual_label)
    doubtful = np.flatnonzero(checked.verdicts == NO_RESULT)
    verdicts = known.judge(records[doubtful], checked.moves[doubtful]).verdicts
    checked.verdicts[doubtful] = np.where(verdicts > MATES, verdicts, NO_RESULT)
    return checked._replace(winners=known.winners(records))


def _examine(
    known: PositionFormat, records: Records, numbers: Numbers, dual_label: bool, tally: Tally
) -> None:
    """A legal position counts even if its move or result is bad, as `relabel` still takes it."""
    verdicts, boards, moves, values, winners = _checked(known, records, dual_label)
    tally.records += len(records)
    for verdict, cause in _CAUSES.items():
        tally.damage.add_records("record", cause, numbers[verdicts == verdict].tolist())

    def field(name: str) -> NDArray[Any]:
        return records[name] if known.has(name) else np.zeros(len(records), np.int16)

    scores = np.where(np.isnan(values), np.nan, field("score"))
    has_move = (moves != NO_MOVE) & (verdicts != ILLEGAL_MOVE)
    positions = Positions(boards, scores, winners, field("ply"), has_move.astype(np.int64))
    legal = np.flatnonzero(np.isin(verdicts, (SOUND, MATES, ILLEGAL_MOVE, NO_RESULT)))
    if len(legal) < len(records):
        positions = Positions(*(column.take(legal) for column in positions))
    tally.add(positions)


def _note_old_moves(label: str, first: Checked, tally: Tally) -> None:
    illegal = int(np.count_nonzero(first.verdicts == ILLEGAL_MOVE))
    try:
        require_mostly_legal(label, illegal, len(first.verdicts))
    except KifumillError:
        tally.note(
            f"{label}: most of its first moves are illegal, as in an older move encoding. "
            "Commands that learn from moves refuse it, but relabel and shuffle take it."
        )
