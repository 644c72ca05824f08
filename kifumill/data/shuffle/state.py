"""The record by which a killed shuffle goes on, and the test of whether it is this job's."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Sequence

import msgspec

from kifumill.data.positions.blocks import Place
from kifumill.data.positions.buckets import Dealing
from kifumill.data.positions.census import Census
from kifumill.data.positions.scales import Scales
from kifumill.data.positions.sources import Source
from kifumill.data.shuffle.options import Shuffle

STATE_FORMAT = 2
_FATES = "damaged", "beyond_score", "in_check", "captures", "excluded", "duplicates"
"""What format 1's `fates` count, after the records that were kept."""


class State(Dealing, kw_only=True):
    """How far a shuffle has come, so that the same command can go on with it."""

    format: int
    job: str
    """A hash of the options, and of the inputs' names, sizes and times."""
    origins: str = ""
    """A hash of the inputs' `Origin`s, which tell a file from another of equal size and time."""
    seed: int
    piece_records: list[int]
    """By output, of which a validation file is the last."""
    piece_bytes: list[int] = []  # noqa: RUF012 (msgspec copies it)
    counts: dict[str, int] = {}  # noqa: RUF012
    """As in `Outcome`."""
    census: Census | None = None
    """With `--validation`."""
    fates: list[int] = []  # noqa: RUF012
    """What format 1 has in place of `counts`."""


def new_state(
    job: Shuffle, sources: Sequence[Source], without: Sequence[Source], scales: Scales, buckets: int
) -> State:
    origins = {source.path: source.origin for source in (*sources, *without)}
    listed = msgspec.json.encode([origins[path] for path in (*job.files, *job.without)])
    return State(
        format=STATE_FORMAT,
        job=_job_name(job, scales),
        origins=hashlib.sha256(listed).hexdigest(),
        seed=secrets.randbits(32) if job.seed is None else job.seed,
        bucket_entries=[0] * buckets,
        bucket_visits=[0] * buckets if job.target.has_visits else [],
        piece_records=[0] * len(job.outputs()),
        piece_bytes=[0] * len(job.outputs()),
        census=Census(bucket_entries=[0] * buckets) if job.validation else None,
    )


def _job_name(job: Shuffle, scales: Scales) -> str:
    """Equal for two jobs if the one can go on from the other.

    A job that format 1 could describe has the name that it had there.
    """
    files = [
        [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        for paths in (job.files, job.without)
    ]
    options = job.unique, job.skip_checks, job.skip_captures, job.max_score, job.split, job.seed
    name = ascii((files, options, job.memory_mb))
    more = job.has_ply_range, job.only_entering_king, job.average, job.validation, job.score_scale
    if any(more):
        name += ascii((more, job.min_ply, job.max_ply, scales))
    return hashlib.sha256(name.encode()).hexdigest()


def upgrade(state: State, job: Shuffle, sources: Sequence[Source]) -> None:
    """Bring a state of format 1 up to date. Its sources all have the output's format."""
    size, left, index = job.record_format.record_bytes, state.records_read, 0
    while index < len(sources) and left >= sources[index].positions:
        left, index = left - sources[index].positions, index + 1
    counts = Counter(dict(zip(_FATES, state.fates[1:], strict=True)))
    counts["read"] = counts["records"] = state.records_read
    state.format, state.place, state.counts = STATE_FORMAT, Place(index, left, left * size), counts
    state.piece_bytes, state.fates = [records * size for records in state.piece_records], []
