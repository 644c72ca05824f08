"""One conversion from start to end: what is checked beforehand, and how a killed one goes on."""

import hashlib
import logging
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from kifumill.data.convert.writing import FOLDER_FORMATS, TARGETS, append_block, publish
from kifumill.data.positions import work_folder
from kifumill.data.positions.blocks import Place, Reader, Reading
from kifumill.data.positions.buckets import count_buckets, set_size
from kifumill.data.positions.census import CENSUS_BYTES, Census, Marks, repeats
from kifumill.data.positions.filters import Sieve, require_answerable, require_true_moves
from kifumill.data.positions.kinds import KINDS
from kifumill.data.positions.outcome import Outcome, require_some_fit
from kifumill.data.positions.request import Request
from kifumill.data.positions.scales import settle_scales
from kifumill.data.positions.sources import (
    Source,
    files_in,
    require_out_apart,
    require_unchanged,
    survey,
)
from kifumill.data.positions.work_folder import ProgressBar, WorkFolder, cut_back, no_bar
from kifumill.data.stamps import shown
from kifumill_core.formats.teacher.compiling import sample_files
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress
from kifumill_core.system.versioned_json import read_stored

STATE_FORMAT = 1

log = logging.getLogger(__name__)


class State(msgspec.Struct):
    """How far a conversion has come, so that the same command can go on with it."""

    format: int
    job: str
    """A hash of the options, and of the inputs' `Origin`s and scales."""
    census: Census | None
    """With `--unique`."""
    place: Place = Place()
    positions: int = 0
    """Of all the blocks before `place`, kept or not."""
    size: int = 0
    """Of the draft, in bytes."""
    counts: dict[str, int] = {}
    """As in `Outcome`."""


def convert(request: Request, bar: ProgressBar = no_bar) -> Outcome:
    """Write the output, going on from where a killed run of the same request had come."""
    if (target := TARGETS.get(request.out.suffix.lower())) is None:
        raise KifumillError(
            f"--out {shown(request.out)}: end the name in one of {', '.join(TARGETS)}"
        )
    may_be_folder = request.out.suffix.lower() in FOLDER_FORMATS
    request.require_free([request.out], may_be_folder)
    given, request = request.files, replace(request, files=files_in(request.files, "convert"))
    require_out_apart(request.out, request.files)
    with bar("Checking") as on_progress:
        sources = survey(request.files, KINDS, request.unique, on_progress)
        without = survey(request.without, KINDS, True, on_progress)
    scales = settle_scales(request, sources, target)
    reading = Reading(target, scales, lambda _: False, request.skip_captures)
    require_answerable(request, sources)
    require_true_moves(sources, reading)
    folder = WorkFolder(request.out, "convert")
    # A folder of games is locked by what writes it, at the end.
    with folder.claimed(folder.path if may_be_folder else request.out):
        counts = _Conversion(request, sources, without, reading, folder).run(bar)
        require_unchanged(sources + without)
        try:
            require_some_fit(counts, target)
        except KifumillError:
            folder.remove()
            raise
        publish(folder.piece(0), request.out, given, scales.mark)
        folder.remove()
    return Outcome(counts, target, scales)


class _Conversion:
    """Fills the draft in the work folder."""

    def __init__(
        self,
        request: Request,
        sources: list[Source],
        without: list[Source],
        reading: Reading,
        folder: WorkFolder,
    ) -> None:
        self._request, self._sources, self._without = request, sources, without
        self._reading, self._folder = reading, folder
        self._state = self._begin()

    def run(self, bar: ProgressBar) -> Counter[str]:
        request, target = self._request, self._reading.target
        keeps_games = target.single is None and not request.unique
        sieve = Sieve(request, target, self._without, keeps_games)
        if marks := self._marks(self._state):
            memory = (request.memory_mb << 20) - set_size(self._without)
            with bar("Reading (1 of 3)") as on_progress:
                marks.deal(self._sources, self._reading, sieve, memory, on_progress)
            with bar("Finding repeats (2 of 3)") as on_progress:
                marks.settle(repeats, target.codec, memory, on_progress)
        with bar("Converting (3 of 3)" if marks else "Converting") as on_progress:
            return self._write(sieve, marks, on_progress)

    def _begin(self) -> State:
        """The saved state of this very job, or else a new one."""
        request, folder = self._request, self._folder
        size = CENSUS_BYTES * sum(source.positions for source in self._sources)
        buckets = count_buckets(request, self._without, size, beside_set=True)
        origins = [source.origin for source in self._sources + self._without]
        options = replace(request, files=(), out=Path(), without=())
        described = ascii((options, len(self._sources), origins, self._reading.scales))
        job = hashlib.sha256(described.encode()).hexdigest()
        if saved := read_stored(folder.state_path, State, STATE_FORMAT):
            marks = self._marks(saved)
            sizes = {folder.piece(0): saved.size} | (marks.sizes() if marks else {})
            if saved.job == job and cut_back(sizes):
                log.info("going on with an unfinished conversion")
                return saved
            cause = "has lost files" if saved.job == job else "had other inputs or options"
            log.warning("an unfinished conversion %s, so this starts afresh", cause)
        folder.remove()
        folder.path.mkdir()
        census = Census(bucket_entries=[0] * buckets) if request.unique else None
        return State(STATE_FORMAT, job, census)

    def _marks(self, state: State) -> Marks | None:
        save = partial(self._folder.save, state)
        return Marks(self._folder.path, state.census, save) if state.census else None

    def _write(self, sieve: Sieve, marks: Marks | None, on_progress: OnProgress) -> Counter[str]:
        state, draft, saved = self._state, self._folder.piece(0), time.monotonic()
        counts = state.counts = Counter(state.counts)
        reader = Reader(self._sources, self._reading, counts)
        with draft.open("ab") as file:

            def save(place: Place) -> None:
                file.flush()
                state.place, state.size = place, file.tell()
                self._folder.save(state, [draft])

            for block in reader.blocks(state.place, on_progress):
                kept = sieve.sift(block, counts)
                if marks:
                    is_repeat = marks.of(state.positions, len(kept))
                    counts["duplicates"] += int(np.count_nonzero(is_repeat))
                    kept = kept & ~is_repeat
                append_block(file, block, kept, self._request.out.suffix.lower(), counts)
                state.positions += len(kept)
                if time.monotonic() - saved >= work_folder.SAVE_SECONDS:
                    save(block.end)
                    saved = time.monotonic()
            save(Place(len(self._sources)))
        return counts


def compile_kernels() -> None:
    """Fill the kernel cache, with conversions of one position."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"start{extension}") for extension in (".psv", ".hcpe3")]
        for file in files:
            file.write_bytes(sample_files()[file.suffix])
        convert(Request(files, Path(folder, "out.hcpe3"), unique=True, input_scale=600))
