"""One shuffle from start to end: what is checked beforehand, and what is left afterwards."""

import logging
import math
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kifumill.data.positions.blocks import Reading
from kifumill.data.positions.buckets import ENTRY_BYTES, VISIT_BYTES, count_buckets, set_size
from kifumill.data.positions.census import wholly_held_out
from kifumill.data.positions.filters import Sieve, require_answerable, require_true_moves
from kifumill.data.positions.kinds import BINARY_KINDS, KINDS
from kifumill.data.positions.outcome import Outcome, require_some_fit
from kifumill.data.positions.scales import settle_scales
from kifumill.data.positions.sources import Source, require_unchanged, survey
from kifumill.data.positions.work_folder import ProgressBar, WorkFolder, cut_back, no_bar
from kifumill.data.shuffle.options import Shuffle
from kifumill.data.shuffle.passes import Passes, ordering_bytes
from kifumill.data.shuffle.publishing import Publisher
from kifumill.data.shuffle.state import STATE_FORMAT, State, new_state, upgrade
from kifumill.data.shuffle.validation import held_out, last_game
from kifumill.data.stamps import shown
from kifumill_core.formats.teacher.compiling import sample_files
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored

log = logging.getLogger(__name__)


def shuffle(job: Shuffle, bar: ProgressBar = no_bar) -> Outcome:
    """Write the job's files, going on from where a killed run of the same job had come."""
    job.require_free(job.outputs())
    with bar("Counting") as on_progress:
        sources = survey(job.files, BINARY_KINDS, True, on_progress)
        without = survey(job.without, KINDS, True, on_progress)
    scales = settle_scales(job, sources, job.target)
    reading = Reading(job.target, scales, lambda each: each.kind == job.target, job.skip_captures)
    require_answerable(job, sources)
    require_true_moves(sources, reading)
    if job.average:
        _require_averageable(job, sources)
    folder = WorkFolder(job.out, "shuffle")
    with folder.claimed(job.out):
        return _Shuffling(job, sources, without, reading, folder).run(bar)


def _require_averageable(job: Shuffle, sources: Sequence[Source]) -> None:
    for source in sources:
        if not source.kind.has_labels:
            cause = f"{source.kind.name} has no score"
        elif source.head.is_dual_label and source.kind == job.target:
            cause = "it has second scores in place of moves"
        else:
            continue
        raise KifumillError(f"{source.label}: {cause}: give --unique in place of --average")


class _Shuffling:
    """A job whose inputs have been counted, and that is the sole writer of its output."""

    def __init__(
        self,
        job: Shuffle,
        sources: list[Source],
        without: list[Source],
        reading: Reading,
        folder: WorkFolder,
    ) -> None:
        self._job, self._sources, self._without = job, sources, without
        self._reading, self._folder = reading, folder
        self._records = sum(source.positions for source in sources)
        self._visits = sum(source.visits for source in sources) if job.target.has_visits else 0
        self._publisher = Publisher(job.out, job.outputs(), job.files, job.without)

    def run(self, bar: ProgressBar) -> Outcome:
        job, folder, scales = self._job, self._folder, self._reading.scales
        state = self._begin()
        self._check_disk(state)
        folder.path.mkdir(exist_ok=True)
        passes = Passes(job, folder, state, self._reading)
        if not state.buckets_done:
            self._deal(passes, state.seed, bar)
        with bar("Writing (4 of 4)" if job.validation else "Writing (2 of 2)") as on_progress:
            passes.order(on_progress)
        require_unchanged(self._sources + self._without)
        for number, count in enumerate(state.piece_records):
            if not count:
                folder.piece(number).touch()
        self._publisher.publish(folder, scales.mark)
        folder.remove()
        passes.counts["written"] = sum(state.piece_records)
        passes.counts["validation"] = state.piece_records[-1] if job.validation else 0
        return Outcome(passes.counts, job.target, scales, state.seed)

    def _deal(self, passes: Passes, seed: int, bar: ProgressBar) -> None:
        job, sieve = self._job, Sieve(self._job, self._job.target, self._without)
        memory = (job.memory_mb << 20) - set_size(self._without)
        if passes.marks and job.validation:
            by_games = self._reading._replace(last_game=last_game)
            choose = partial(held_out, job.validation, seed)
            with bar("Choosing games (1 of 4)") as on_progress:
                passes.marks.deal(self._sources, by_games, sieve, memory, on_progress, choose)
            with bar("Comparing positions (2 of 4)") as on_progress:
                passes.marks.settle(wholly_held_out, job.target.codec, memory, on_progress)
        with bar("Reading (3 of 4)" if job.validation else "Reading (1 of 2)") as on_progress:
            passes.deal(self._sources, sieve, memory, on_progress)
        try:
            require_some_fit(passes.counts, job.target)
        except KifumillError:
            self._folder.remove()
            raise

    def _begin(self) -> State:
        """The saved state of this very job, or a new one. Nothing is removed before a refusal."""
        job, size = self._job, ordering_bytes(self._job, self._records, self._visits)
        buckets = count_buckets(job, self._without, size, beside_set=bool(job.validation))
        new = new_state(job, self._sources, self._without, self._reading.scales, buckets)
        saved = read_stored(self._folder.state_path, State, STATE_FORMAT)
        if saved and saved.job == new.job and saved.origins in ("", new.origins):
            self._publisher.old_pieces(self._published(saved))
            if saved.format == 1:
                upgrade(saved, job, self._sources)
            if self._resume(saved):
                saved.origins = new.origins
                return saved
        else:
            self._publisher.old_pieces()
            if saved:
                log.warning(
                    "an unfinished shuffle had other inputs or options, so this starts afresh"
                )
        self._folder.remove()
        return new

    def _published(self, state: State) -> set[Path]:
        """The outputs that a killed run of this job had already given their names."""
        if state.buckets_done < len(state.bucket_entries):
            return set()
        outputs = enumerate(self._job.outputs())
        return {path for number, path in outputs if not self._folder.piece(number).exists()}

    def _resume(self, state: State) -> bool:
        """Cut the files back to the last save. False if part of that is gone."""
        passes = Passes(self._job, self._folder, state, self._reading)
        sizes = passes.buckets.sizes()
        if sizes:  # otherwise the pieces are whole, and some may have their final names
            sizes |= {self._folder.piece(n): size for n, size in enumerate(state.piece_bytes)}
        if passes.marks and not state.buckets_done:
            sizes |= passes.marks.sizes()
        if cut_back(sizes):
            log.info("going on with an unfinished shuffle")
            return True
        log.warning("files of an unfinished shuffle are missing, so this starts afresh")
        return False

    def _check_disk(self, state: State) -> None:
        """At its fullest the folder holds every bucket, any marks, and the output of one bucket."""
        job, records = self._job, self._records
        visit_bytes = VISIT_BYTES * self._visits
        output = records * (job.record_format.record_bytes + 2 * job.target.has_visits)
        needed = (output + visit_bytes) / len(state.bucket_entries)
        if state.buckets_done == len(state.bucket_entries):
            return
        if not state.buckets_done:
            marks = 8 * records * (job.validation or 0)
            needed += records * ENTRY_BYTES + visit_bytes + marks - self._folder.size()
        if needed > (free := shutil.disk_usage(job.out.parent).free):
            raise KifumillError(
                f"this shuffle needs {math.ceil(needed / 1e6):,} MB beside {shown(job.out)}, where "
                f"{free // 10**6:,} MB are free: make room, or choose another disk for --out"
            )


def compile_kernels() -> None:
    """Fill the kernel cache, with shuffles of one position."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "start.psv")).write_bytes(sample_files()[".psv"])
        shuffle(Shuffle([file], Path(folder, "kept.psv"), validation=0.5))
        shuffle(Shuffle([file], Path(folder, "none.hcpe3"), without=[file], average=True))
