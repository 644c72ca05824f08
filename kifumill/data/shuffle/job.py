"""One shuffle from start to end: what is checked beforehand, and what is left afterwards."""

import hashlib
import logging
import math
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from kifumill.data.output import sole_writer
from kifumill.data.shuffle import kernels
from kifumill.data.shuffle.identity import WORDS, Words, steps_of
from kifumill.data.shuffle.inputs import FORMATS, Input, common_scale, count_records, read_blocks
from kifumill.data.shuffle.kernels import DUPLICATE, ENTRY_BYTES, Filters
from kifumill.data.shuffle.passes import ORDERING_BYTES, Passes
from kifumill.data.shuffle.publishing import Publisher
from kifumill.data.shuffle.state import STATE_FORMAT, State, WorkFolder, cut_back
from kifumill_core.formats.teacher.compiling import sample_files
from kifumill_core.formats.teacher.huffman import POSITION_BYTES, transcode
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.system.errors import KifumillError, is_disk_full
from kifumill_core.system.memory import Need, require_memory
from kifumill_core.system.progress import OnProgress, no_progress

_BUCKET_FILL = 0.9  # of the memory, on average: the rest is for chance
_LEAST_WRITE = 4096  # bytes at a time to one bucket
_SET_ROWS = 1.5  # of the hash set, for each position to leave out

ProgressBar = Callable[[str], AbstractContextManager[OnProgress]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shuffle:
    """What `kifumill shuffle` was asked. The fields are its options."""

    files: Sequence[Path]
    out: Path
    unique: bool = False
    without: Sequence[Path] = ()
    skip_checks: bool = False
    skip_captures: bool = False
    max_score: int | None = None
    split: int | None = None
    memory_mb: int = 1024
    seed: int | None = None

    def pieces(self) -> list[Path]:
        """The output's files: `a.psv`, or with `split` `a-000.psv`, `a-001.psv` and so on."""
        return [self.piece(number) for number in range(self.split)] if self.split else [self.out]

    def piece(self, number: int) -> Path:
        digits = max(3, len(str((self.split or 1) - 1)))
        return self.out.with_stem(f"{self.out.stem}-{number:0{digits}}")


class Shuffled(NamedTuple):
    """Numbers of records. Each that was read is written, or counted under one reason."""

    read: int
    written: int
    damaged: int
    beyond_score: int
    in_check: int
    captures: int
    excluded: int
    duplicates: int
    seed: int


def shuffle(job: Shuffle, bar: ProgressBar = lambda _: nullcontext(no_progress)) -> Shuffled:
    """Write the job's pieces, going on from where a killed run of the same job had come."""
    known = _output_format(job)
    with bar("Counting") as on_progress:
        inputs, without = (count_records(paths, on_progress) for paths in (job.files, job.without))
    _check_inputs(job, known, inputs)
    folder = WorkFolder(job.out)
    with sole_writer(job.out):
        try:
            return _shuffle(job, known, inputs, without, folder, bar)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise KifumillError(
                f"the disk of {job.out} is full: make room, and the same command goes on"
            ) from None
        except KifumillError:
            if not (folder.path / "state.json").exists():
                folder.remove()
            raise


def _shuffle(
    job: Shuffle,
    known: PositionFormat,
    inputs: list[Input],
    without: list[Input],
    folder: WorkFolder,
    bar: ProgressBar,
) -> Shuffled:
    records, memory = sum(file.records for file in inputs), job.memory_mb << 20
    buckets = _bucket_count(job, records, without)
    scale = common_scale(job.files, job.out, known.scale) if known.has("score") else None
    publisher = Publisher(job.out, job.pieces(), job.files, job.without)
    state = _begin(job, known, _new_state(job, buckets, inputs + without), folder, publisher)
    _check_disk(job, known, records, state, folder)
    folder.path.mkdir(exist_ok=True)
    bound = -1 if job.max_score is None else job.max_score
    flags = job.unique, job.skip_checks, job.skip_captures
    filters = Filters(state.seed, *flags, bound, known.offset("score"))
    passes = Passes(folder, state, known, filters, memory)
    if not state.buckets_done:
        with bar("Reading (1 of 2)") as on_progress:
            passes.deal(inputs, _excluded(without, known), on_progress)
    with bar("Writing (2 of 2)") as on_progress:
        passes.order(on_progress)
    for file in inputs + without:
        with suppress(FileNotFoundError):  # it has been read whole, and may be deleted for room
            file.check_unchanged()
    for number, count in enumerate(state.piece_records):
        if not count:
            folder.piece(number).touch()
    publisher.publish(folder, scale)
    folder.remove()
    return Shuffled(records, *state.fates, seed=state.seed)  # type: ignore[misc]


def _output_format(job: Shuffle) -> PositionFormat:
    if (known := FORMATS.get(job.out.suffix.lower())) is None:
        raise KifumillError(f"--out {job.out}: end the name in one of {', '.join(FORMATS)}")
    if job.skip_captures and not known.has("move"):
        raise KifumillError(f"{known.name} has no move: leave out --skip-captures")
    if job.max_score is not None and not known.has("score"):
        raise KifumillError(f"{known.name} has no score: leave out --max-score")
    read = {path.resolve() for path in (*job.files, *job.without)}
    for piece in job.pieces():
        if piece.is_dir() or piece.resolve() in read:
            what = "a folder" if piece.is_dir() else "an input"
            raise KifumillError(f"{piece} is {what}: choose another name for --out")
    return known


def _check_inputs(job: Shuffle, known: PositionFormat, inputs: list[Input]) -> None:
    for file in inputs:
        if others := file.formats - {known.name}:
            raise KifumillError(
                f"{file.path} is {min(others)}, but {job.out} would be {known.name}: a shuffle "
                "does not convert, so give files of one format and an --out to match"
            )


def _bucket_count(job: Shuffle, records: int, without: list[Input]) -> int:
    """Refuses too little memory for the job, and more than the machine has."""

    def buckets(memory: int) -> int:
        return max(1, math.ceil(records * ORDERING_BYTES / (_BUCKET_FILL * memory)))

    table, enough = 8 * WORDS * _set_rows(without), job.memory_mb
    while table + buckets(enough << 20) * _LEAST_WRITE > enough << 20:
        enough += 1 + enough // 16
    if enough > job.memory_mb:
        what = "the positions of --without" if table > enough << 19 else f"{records:,} records"
        raise KifumillError(f"--memory-mb {job.memory_mb} is too little for {what}: give {enough}")
    used = min(job.memory_mb << 20, table + records * ORDERING_BYTES)
    require_memory([Need(used, "the shuffle", "--memory-mb")])
    return buckets(job.memory_mb << 20)


def _set_rows(without: list[Input]) -> int:
    return int(_SET_ROWS * sum(file.records for file in without)) + bool(without)


def _job_name(job: Shuffle) -> str:
    """Equal for two jobs if the one can go on from the other."""
    files = [
        [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        for paths in (job.files, job.without)
    ]
    options = job.unique, job.skip_checks, job.skip_captures, job.max_score, job.split, job.seed
    return hashlib.sha256(ascii((files, options, job.memory_mb)).encode()).hexdigest()


def _new_state(job: Shuffle, buckets: int, files: list[Input]) -> State:
    return State(
        STATE_FORMAT,
        _job_name(job),
        secrets.randbits(32) if job.seed is None else job.seed,
        bucket_entries=[0] * buckets,
        piece_records=[0] * len(job.pieces()),
        fates=[0] * (DUPLICATE + 1),
        origins=hashlib.sha256(msgspec.json.encode([file.origin for file in files])).hexdigest(),
    )


def _begin(
    job: Shuffle, known: PositionFormat, new: State, folder: WorkFolder, publisher: Publisher
) -> State:
    """The saved state of this very job, or else `new`. Nothing is removed before a refusal."""
    saved = folder.saved()
    if saved and saved.job == new.job and saved.origins in ("", new.origins):
        publisher.old_pieces(_published(job, saved, folder))
        if _resume(folder, saved, known):
            saved.origins = new.origins
            return saved
    else:
        publisher.old_pieces()
        if saved:
            log.warning("an unfinished shuffle had other inputs or options, so this starts afresh")
    folder.remove()
    return new


def _published(job: Shuffle, state: State, folder: WorkFolder) -> set[Path]:
    """The pieces that a killed run of this job had already given their names."""
    if state.buckets_done < len(state.bucket_entries):
        return set()
    return {piece for n, piece in enumerate(job.pieces()) if not folder.piece(n).exists()}


def _resume(folder: WorkFolder, state: State, known: PositionFormat) -> bool:
    """Cut the files back to the last save. False if part of that is gone."""
    sizes = {
        folder.bucket(number): entries * ENTRY_BYTES
        for number, entries in enumerate(state.bucket_entries)
        if number >= state.buckets_done
    }
    if sizes:  # otherwise the pieces are whole, and some may have their final names
        for number, records in enumerate(state.piece_records):
            sizes[folder.piece(number)] = records * known.record_bytes
    if all(cut_back(path, size) for path, size in sizes.items()):
        log.info("going on with an unfinished shuffle")
        return True
    log.warning("files of an unfinished shuffle are missing, so this starts afresh")
    return False


def _check_disk(
    job: Shuffle, known: PositionFormat, records: int, state: State, folder: WorkFolder
) -> None:
    """At its fullest the folder holds every bucket, and the output of one."""
    if state.buckets_done:
        needed = max(state.bucket_entries[state.buckets_done :], default=0) * known.record_bytes
    else:
        one_bucket = records / len(state.bucket_entries) * known.record_bytes
        needed = math.ceil(records * ENTRY_BYTES + one_bucket) - folder.size()
    if needed > (free := shutil.disk_usage(job.out.parent).free):
        raise KifumillError(
            f"this shuffle needs {math.ceil(needed / 1e6):,} MB beside {job.out}, where "
            f"{free // 10**6:,} MB are free: make room, or choose another disk for --out"
        )


def _excluded(without: list[Input], known: PositionFormat) -> Words:
    """The positions of the `--without` files, as a hash set."""
    table = np.zeros((_set_rows(without), WORDS), np.int64)
    steps, damaged = steps_of(known.codec), Counter[str]()
    for records, entries, source, label, _ in read_blocks(without):
        positions = transcode(source.codec, known.codec, source.rows(records))
        entries.bytes[: len(records), :POSITION_BYTES] = positions
        damaged[label] += kernels.exclude(steps, entries, len(records), table)
    for label, count in (+damaged).items():
        log.warning("%s: %d records are no positions, so they exclude nothing", label, count)
    return table


def compile_kernels() -> None:
    """Fill the kernel cache, with a shuffle of one position."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "start.psv")).write_bytes(sample_files()[".psv"])
        shuffle(Shuffle([file], Path(folder, "kept.psv")))
        shuffle(Shuffle([file], Path(folder, "none.psv"), without=[file]))
