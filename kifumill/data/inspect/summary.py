"""What an inspection found, in the form that `--json` prints."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kifumill.data.inspect.damage import Damage
from kifumill.data.inspect.sampling import Sampler
from kifumill.data.inspect.tally import Histogram, Tally
from kifumill_core.formats.scale_fit import LEAST_POSITIONS
from kifumill_core.system.text import printable

_BACKWARDS = 0.4  # scores that name the winner less often than this are seen from the wrong side


@dataclass
class Inputs:
    """The files of an inspection. Each member of an archive counts as one."""

    disk_bytes: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    """How many files have each."""
    scales: set[float] = field(default_factory=set)
    """At which the other commands would read the files' scores."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """Files of other kinds in folders and archives, by extension."""
    refused: list[str] = field(default_factory=list)
    """A message for each file that could not be read, or not to its end."""


class Results(msgspec.Struct):
    black: int
    white: int
    draw: int
    unknown: int


class Spread(msgspec.Struct):
    """Of a whole number. `p5` is the least one that 5% of all are at or below."""

    min: int
    p5: int
    p25: int
    median: int
    p75: int
    p95: int
    max: int
    mean: float


class ScoreScale(msgspec.Struct):
    fitted: float | None
    positions: int
    """How many the fit rests on."""
    read_at: list[float]
    agreement: float | None
    """Of the won or lost positions with a score other than 0: the share whose sign is right."""


class Sample(msgspec.Struct):
    """What was examined, and found there. These counts are not scaled."""

    share: float
    records: int
    positions: int
    damaged: int
    repeated: int
    """Within the sample. The input's share is at least about this one's, and may be far higher."""
    all_records_counted: bool
    """Whether the summary's `records` is exact all the same."""


class Summary(msgspec.Struct):
    """With a `sample`, counts are estimates for the whole input. docs/inspect.md has each field."""

    formats: dict[str, int]
    bytes: int
    sample: Sample | None
    records: int
    positions: int
    games: int
    results: Results
    game_results: Results
    in_check: int
    entered_king: int
    handicap: int
    mate_scores: int
    without_score: int
    without_policy: int
    repeated: int | None
    repeated_is_exact: bool
    scores: Spread | None
    move_numbers: Spread | None
    policy_sizes: Spread | None
    game_lengths: Spread | None
    score_scale: ScoreScale
    damaged: int
    minor_faults: int
    unread_bytes: int
    damage: list[Damage]
    unlisted_faults: int
    notes: list[str]
    passed_over: dict[str, int]
    refused: list[str]


def summarise(inputs: Inputs, sampler: Sampler, tally: Tally) -> Summary:
    """Counts from a sample are scaled up: those of records by records, where all were counted."""
    damage, passed, positions = tally.damage, sampler.passed_records, int(tally.results.sum())
    share = sampler.share
    records_share = tally.records / (tally.records + passed) if passed else share
    whole, all_records = partial(_scaled, share), partial(_scaled, records_share)
    (repeated, is_exact), sample = tally.repeats.count(), None
    if share < 1:
        found = damage.counts["record"] + damage.counts["ending"]
        counted = passed is not None
        sample = Sample(share, tally.records, positions, found, repeated, counted)
    return Summary(
        formats=dict(inputs.formats),
        bytes=inputs.disk_bytes,
        sample=sample,
        records=all_records(tally.records),
        positions=whole(positions),
        games=all_records(tally.game_results.sum()),
        results=_results(share, tally.results),
        game_results=_results(records_share, tally.game_results),
        in_check=whole(tally.shares["in_check"]),
        entered_king=whole(tally.shares["entered_king"]),
        handicap=whole(tally.shares["handicap"]),
        mate_scores=whole(tally.shares["mate_scores"]),
        without_score=whole(tally.shares["without_score"]),
        without_policy=whole(tally.shares["without_policy"]),
        repeated=None if sample else repeated,
        repeated_is_exact=is_exact and not sample,
        scores=_spread(tally.scores),
        move_numbers=_spread(tally.move_numbers),
        policy_sizes=_spread(tally.policy_sizes),
        game_lengths=_spread(tally.game_lengths),
        score_scale=_score_scale(inputs, tally),
        damaged=all_records(damage.counts["record"]) + damage.counts["ending"],
        minor_faults=all_records(damage.counts["minor"]),
        unread_bytes=damage.unread_bytes,
        damage=damage.listed,
        unlisted_faults=sum(damage.counts.values()) - sum(each.count for each in damage.listed),
        notes=[printable(note) for note in [*tally.notes, *_backwards_scores(tally)]],
        passed_over=dict(inputs.passed_over),
        refused=[printable(message) for message in inputs.refused],
    )


def _scaled(share: float, count: Any) -> int:
    """From a count in that share of the input to one for all of it."""
    return round(int(count) / (share or 1))


def _results(share: float, by_winner: NDArray[np.int64]) -> Results:
    draw, black, white, unknown = (_scaled(share, count) for count in by_winner)
    return Results(black, white, draw, unknown)


def _spread(histogram: Histogram) -> Spread | None:
    numbers, counts = histogram.occurring()
    if not len(numbers):
        return None
    shares = np.array([0, 0.05, 0.25, 0.5, 0.75, 0.95, 1])
    marks = numbers[np.searchsorted(counts.cumsum(), shares * counts.sum())].tolist()
    marks.append(round(float(np.average(numbers, weights=counts)), 2))
    return Spread(*marks)


def _score_scale(inputs: Inputs, tally: Tally) -> ScoreScale:
    fitted, (wrong, right) = tally.score_table.fit(), tally.foretold.sum(axis=0).tolist()
    return ScoreScale(
        fitted=fitted and round(fitted, 1),
        positions=int(tally.score_table.positions.sum()),
        read_at=sorted({round(scale, 2) for scale in inputs.scales}),
        agreement=round(right / (wrong + right), 4) if wrong + right else None,
    )


def _backwards_scores(tally: Tally) -> list[str]:
    """A converter that forgets whose side a score or a result is seen from leaves this trace."""
    return [
        f"With {side} to move, the score favours the side that won in only "
        f"{right / (wrong + right):.0%} of positions. Check whose side the file's scores and "
        "results are seen from."
        for side, (wrong, right) in zip(("Black", "White"), tally.foretold.tolist(), strict=True)
        if wrong + right >= LEAST_POSITIONS and right < _BACKWARDS * (wrong + right)
    ]
