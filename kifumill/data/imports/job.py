"""Adds files, archives and other runs to a run, each game once, and reports what is wrong."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kifumill.data.imports.member import MemberImport
from kifumill.data.imports.merging import merge_run, shard_bytes
from kifumill.data.imports.reading import MemberBytes
from kifumill.data.imports.report import ImportReport
from kifumill.data.imports.scales import Offer
from kifumill_core.formats.packing.archives import (
    CutShortError,
    check_packing,
    content_extension,
    is_packed,
    members,
)
from kifumill_core.formats.packing.folders import files_under
from kifumill_core.formats.teacher.files import MemberFinder
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.teacher.table import LABELLED_FORMATS, default_scale
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.sources import SourceLog
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import open_input

EXTENSIONS = [*LABELLED_FORMATS, *TEXT_READERS]
_SHARES = {"check": 0.04, "recognise": 0.04, "read": 0.92}  # of a file's time, by pass

log = logging.getLogger(__name__)


def find_sources(
    paths: Sequence[Path], into: Path | None = None, passed_over: Counter[str] | None = None
) -> list[Path]:
    """The files and the run folders that `paths` name. All are checked before any is imported.

    `into` is the folder of the run that will take them. Files of other kinds that lie in folders
    are counted in `passed_over`.
    """
    sources = []
    for path in paths:
        if not path.is_dir():
            open_input(path).close()
            if content_extension(path) not in (None, *EXTENSIONS):
                raise KifumillError(
                    f"{path} names no format: end it in one of {', '.join(EXTENSIONS)}"
                )
            sources.append(path)
        elif not (path / "run.json").exists():
            sources += files_under(path, EXTENSIONS, passed_over)
        elif into and into.exists() and into.samefile(path):
            sources += _own_files(path, passed_over)
        else:
            sources.append(RunFolder.open(path).path)
    return sources


def _own_files(run: Path, passed_over: Counter[str] | None) -> list[Path]:
    """A run may have been made in the very folder that holds the user's games."""
    try:
        return files_under(run, EXTENSIONS, passed_over)
    except KifumillError:
        raise KifumillError(f"{run} cannot be merged into itself: give another --dir") from None


class Importer:
    """Progress is in bytes on disk. Without a `score_scale`, each file is read at its own."""

    def __init__(
        self,
        run: RunFolder,
        on_progress: OnProgress = no_progress,
        score_scale: float | None = None,
    ) -> None:
        self.report = ImportReport()
        self._run, self._sources = run, SourceLog(run)
        self._on_progress, self._scale = on_progress, score_scale
        self._done = self._total = 0
        self._passes: dict[str, int] = {}  # how far each has come in the present file

    def add_files(self, sources: Sequence[Path]) -> ImportReport:
        """Takes what `find_sources` gives. One that cannot be read costs no other."""
        sizes = [_size(path) for path in sources]
        self._done, self._total = 0, sum(sizes)
        try:
            for path, size in zip(sources, sizes, strict=True):
                self._add(path)
                self._done += size
                self._on_progress(self._done, self._total)
        finally:
            self._sources.save_scales()
        return self.report

    def _add(self, path: Path) -> None:
        self._passes = {}
        try:
            self._add_run(path) if path.is_dir() else self._add_file(path)
        except CutShortError as error:
            log.warning("%s", error)
        except KifumillError as error:
            self._refuse(str(path), error)

    def _add_run(self, path: Path) -> None:
        def on_progress(done: int, _: int) -> None:
            self._on_progress(self._done + done, self._total)

        merge_run(RunFolder.open(path), self._run, self._sources, self.report, on_progress)
        self.report.sound_files += 1

    def _add_file(self, path: Path) -> None:
        # A single binary file needs no such check, because recognising it unpacks all of it.
        if is_packed(path) and content_extension(path) not in LABELLED_FORMATS:
            check_packing(path, partial(self._advance, "check"))
        marked = None if self._scale else marked_scale(path)
        finder = MemberFinder()  # for the later passes, since a packed stream cannot seek

        def reopen(index: int, limit: int) -> MemberBytes:
            return MemberBytes(finder.open(path, index), partial(self._advance, "read"), limit)

        for index, member in enumerate(members(path)):
            if member.extension not in EXTENSIONS:
                self.report.passed_over[member.extension] += 1
                continue
            first_pass = MemberBytes(member, partial(self._advance, "recognise"), None)
            try:
                job = MemberImport(self._run, self._sources, self.report, member)
                offer = Offer(self._scale, marked, default_scale(member.extension))
                job.run(first_pass, partial(reopen, index), offer)
            except KifumillError as error:
                self._refuse(member.label, error)

    def _advance(self, name: str, done: int) -> None:
        self._passes[name] = max(done, self._passes.get(name, 0))
        weighed = sum(_SHARES[name] * done for name, done in self._passes.items())
        self._on_progress(self._done + int(weighed), self._total)

    def _refuse(self, label: str, error: KifumillError) -> None:
        log.error("%s", error if label in str(error) else f"{label}: {error}")
        self.report.refused.append(Path(label))


def _size(path: Path) -> int:
    if path.is_dir():
        return shard_bytes(RunFolder.open(path))
    return path.stat().st_size if path.exists() else 0
