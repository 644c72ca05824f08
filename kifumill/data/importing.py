"""Adds files of games to a run, each file's content once, and reports what is wrong in them."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from kifumill.data.progress import OnProgress, no_progress
from kifumill_core.formats.folders import files_under
from kifumill_core.formats.hcpe3 import read_hcpe3
from kifumill_core.formats.imported import Findings, ImportedGame, MinorFault
from kifumill_core.formats.kifu import Fault, plain_lines
from kifumill_core.formats.kifu_import import from_kifus
from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher import read_hcpe, read_psv
from kifumill_core.formats.text_records import TEXT_READERS
from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.writer import GameWriter
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import BoundedLog
from kifumill_core.system.text import open_input, read_lines

log = logging.getLogger(__name__)

_BINARY: dict[str, Callable[[BinaryIO, float], Findings]] = {
    ".hcpe3": read_hcpe3,
    ".hcpe": read_hcpe,
    ".psv": read_psv,
    ".bin": read_psv,  # what YaneuraOu's gensfen names them
}
_EXTENSIONS = [*_BINARY, *TEXT_READERS]
FAULTS_SHOWN = 20
"""For each file. The rest go only to the run's import log."""


@dataclass
class ImportReport:
    games: int = 0
    positions: int = 0
    sound_files: int = 0
    """Those that were read and were not all faults."""
    known_files: int = 0
    bad_records: int = 0
    refused: list[Path] = field(default_factory=list)


def find_sources(paths: Sequence[Path]) -> list[Path]:
    """Check every name before anything is imported, and look into folders."""
    sources = []
    for path in paths:
        if path.is_dir():
            sources += files_under(path, _EXTENSIONS)
            continue
        open_input(path).close()
        if path.suffix.lower() not in _EXTENSIONS:
            raise KifumillError(
                f"{path} names no format: end it in one of {', '.join(_EXTENSIONS)}"
            )
        sources.append(path)
    return sources


class Importer:
    def __init__(
        self, run: RunFolder, on_progress: OnProgress = no_progress, score_scale: float = SCALE
    ) -> None:
        self._scale = score_scale
        self.report = ImportReport()
        self._writer, self._on_progress = GameWriter(run), on_progress
        self._fault_path = run.logs / "import.log"
        self._fault_log = BoundedLog(self._fault_path)
        self._done = self._total = 0  # bytes

    def add_files(self, sources: Sequence[Path]) -> ImportReport:
        """A file that cannot be read is reported, and costs no other file."""
        sizes = [path.stat().st_size if path.exists() else 0 for path in sources]
        self._done, self._total = 0, sum(sizes)
        for path, size in zip(sources, sizes, strict=True):
            try:
                self._add_file(path)
            except KifumillError as error:
                log.error("%s", error if str(path) in str(error) else f"{path}: {error}")
                self.report.refused.append(path)
            self._done += size
            self._on_progress(self._done, self._total)
        return self.report

    def _add_file(self, path: Path) -> None:
        key = _content_key(path)
        if self._writer.has_source(key):
            self.report.known_files += 1
            return
        bad_before = self.report.bad_records
        games = self._games(path, key)
        # A file that gives nothing is not noted as imported, so it is reported every time.
        if (first := next(games, None)) is not None:
            added = self._writer.add_source(key, chain([first], games), checked=True)
            self.report.games += added.games
            self.report.positions += added.positions
        self.report.sound_files += first is not None or self.report.bad_records == bad_before

    def _games(self, path: Path, key: str) -> Iterator[Game]:
        faults = number = 0
        for number, found in enumerate(self._findings(path), 1):
            if isinstance(found, ImportedGame):
                game_id = hashlib.blake2b(f"{key} {number}".encode(), digest_size=16).hexdigest()
                yield found.game(game_id, path.name)
            else:
                faults += 1
                self._tell(path, found, faults)
        if not number:
            raise KifumillError(f"{path} holds no game: check that it is the right file")

    def _findings(self, path: Path) -> Findings:
        extension = path.suffix.lower()
        if extension in TEXT_READERS:
            yield from from_kifus(TEXT_READERS[extension](read_lines(path)), self._scale)
            return
        with open_input(path) as file:
            for index, found in enumerate(_BINARY[extension](file, self._scale)):
                if index % 256 == 0:
                    self._on_progress(self._done + file.tell(), self._total)
                yield found

    def _tell(self, path: Path, fault: Fault, count: int) -> None:
        lost = not isinstance(fault, MinorFault)
        self.report.bad_records += lost
        message = f"{path}, {fault.place}: {fault.cause}{'; skipped' if lost else ''}"
        self._fault_log.handle(logging.makeLogRecord({"msg": message, "levelno": logging.INFO}))
        if count <= FAULTS_SHOWN or "truncated" in fault.cause:
            log.warning("%s", message)
        elif count == FAULTS_SHOWN + 1:
            log.warning("%s has more faults, which are listed in %s", path, self._fault_path)


def _content_key(path: Path) -> str:
    """The same for copies of a file, and for a text that is saved again in another encoding."""
    extension = path.suffix.lower()
    if extension in _BINARY:
        with open_input(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    for _, text in plain_lines(read_lines(path)):
        digest.update(f"{text}\n".encode())
    return digest.hexdigest()
