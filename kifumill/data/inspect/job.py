"""Goes through a user's files, and has each examined in the way of its format."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kifumill.data.inspect.game_files import examine_games
from kifumill.data.inspect.position_files import examine_positions
from kifumill.data.inspect.sampling import BUDGET, TEXT_COST, Sampler, stride_for
from kifumill.data.inspect.sources import EXTENSIONS, Source, find_files, first_extension
from kifumill.data.inspect.summary import Inputs, Summary, summarise
from kifumill.data.inspect.tally import Tally
from kifumill.data.inspect.text_files import examine_text
from kifumill_core.formats.packing.archives import (
    CutShortError,
    UnreadableError,
    content_extension,
    is_packed,
    members,
)
from kifumill_core.formats.packing.folders import describe_kinds
from kifumill_core.formats.teacher.compiling import sample_files
from kifumill_core.formats.teacher.game_files import GameFormat
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.teacher.table import FORMATS, default_scale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import as_text

_PLY_BYTES = {".hcpe3": 40, ".pack": 4}  # about; they only size a sample
_BINARY_PACKING, _TEXT_PACKING = 2, 6  # how many times smaller packing makes a file, about


class Inspection(NamedTuple):
    summary: Summary
    tally: Tally
    """The counts behind it, for plots. They are those of the sample, if there is one."""


def inspect_files(
    paths: Sequence[Path], on_progress: OnProgress = no_progress, budget: int | None = BUDGET
) -> Inspection:
    """`budget` is about how many binary positions a sample has. With None, all are examined.

    A file that cannot be read costs no other, and is named in the summary's `refused`.
    """
    passed_over = Counter[str]()
    files = find_files(paths, passed_over)
    stride: int | None = stride_for(sum(map(_likely_cost, files)), budget) if budget else 1
    while stride:
        (survey := _Survey(files, Sampler(stride), on_progress)).run()
        stride = survey.sampler.better_stride(budget) if budget else None
    survey.inputs.passed_over += passed_over
    return Inspection(summarise(survey.inputs, survey.sampler, survey.tally), survey.tally)


def _likely_cost(path: Path) -> float:
    """Of examining all of a file, by its size on disk."""
    extension, size = content_extension(path) or first_extension(path), path.stat().st_size
    if extension not in EXTENSIONS:
        return 0
    if extension not in FORMATS:
        return size * TEXT_COST * (_TEXT_PACKING if is_packed(path) else 1)
    position_bytes = FORMATS[extension].record_bytes or _PLY_BYTES.get(extension, 40)
    return size / position_bytes * (_BINARY_PACKING if is_packed(path) else 1)


class _Survey:
    """One pass over all the files. Progress is in bytes on disk."""

    def __init__(self, files: Sequence[Path], sampler: Sampler, on_progress: OnProgress) -> None:
        self._sizes = [(path, path.stat().st_size) for path in files]
        self.inputs = Inputs(disk_bytes=sum(size for _, size in self._sizes))
        self.sampler, self.tally = sampler, Tally()
        self._on_progress, self._done = on_progress, 0

    def run(self) -> None:
        for path, size in self._sizes:
            try:
                self._examine_file(path)
            except KifumillError as error:
                self._refuse(as_text(str(path)), error)
            self._done += size
        self.tally.flush()

    def _advance(self, in_file: int) -> None:
        self._on_progress(self._done + in_file, self.inputs.disk_bytes)

    def _examine_file(self, path: Path) -> None:
        is_archive, marked = content_extension(path) is None, marked_scale(path)
        label, others, found = as_text(str(path)), Counter[str](), False
        failure: UnreadableError | None = None
        try:
            for member in members(path):
                if is_archive and member.extension not in EXTENSIONS:
                    others[member.extension] += 1
                    continue
                source, found = Source(member, self._advance), True
                self._examine(source, marked)
                failure = source.failure
        except UnreadableError as error:
            if not failure:  # a tar that has failed inside a member fails again after it
                self.tally.damage.begin_file(label)
                self._count_failure(label, error)
            return
        if not found:
            only = f", only {describe_kinds(others)}" if others else ""
            raise KifumillError(f"{label} holds no games or positions{only}: name another file")
        self.inputs.passed_over += others

    def _examine(self, source: Source, marked: float | None) -> None:
        known, records_before = source.format, self.tally.records
        self.tally.damage.begin_file(source.label)
        try:
            if source.head or not source.failure:
                source.check_format()
            if isinstance(known, PositionFormat):
                examine_positions(source, known, self.sampler, self.tally)
            elif isinstance(known, GameFormat):
                examine_games(source, known, self.sampler, self.tally)
            elif source.head:
                examine_text(source, self.sampler, self.tally)
        except KifumillError as error:
            self._refuse(source.label, error)
            if self.tally.records == records_before:
                return
            self.tally.damage.add("ending", "it cannot be read to its end", "text")
        self.inputs.formats[known.name if known else source.extension[1:].upper()] += 1
        if not known or known.has_labels:
            self.inputs.scales.add(marked or default_scale(source.extension))
        if source.failure:
            self._count_failure(source.label, source.failure)
        elif not source.head:
            self.tally.note(f"{source.label} is empty.")
        elif not known and self.sampler.stride == 1 and self.tally.records == records_before:
            self.tally.note(f"{source.label} holds no game or position.")

    def _count_failure(self, label: str, failure: UnreadableError) -> None:
        """What came before a cut is sound. After a wrong checksum, nothing of the file is sure."""
        if isinstance(failure, CutShortError):
            self.tally.damage.add("ending", "it is cut short: fetch or copy it again", "packing")
        else:
            cause = "it cannot be unpacked to its end, and what came out may be wrong"
            self.tally.damage.add("ending", cause, "packing")
            self._refuse(label, failure)

    def _refuse(self, label: str, error: KifumillError) -> None:
        self.inputs.refused.append(str(error) if label in str(error) else f"{label}: {error}")


def compile_kernels() -> None:
    """Fill the kernel cache, by inspecting a file of one move."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "start.hcpe3")).write_bytes(sample_files()[".hcpe3"])
        inspect_files([file])
