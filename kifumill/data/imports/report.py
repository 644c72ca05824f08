"""What an import did, and what it found wrong."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kifumill_core.formats.imported import MinorFault, Truncation, Unread
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.logs import BoundedLog

FAULTS_SHOWN = 20
"""For each file. The rest go only to the run's import log."""

log = logging.getLogger(__name__)


@dataclass
class ImportReport:
    """A member of an archive counts as a file, and so does a run that is merged."""

    games: int = 0
    positions: int = 0
    value_only: int = 0
    """Of those positions, the ones that have no move."""
    sound_files: int = 0
    """Those that were read and were not all faults."""
    known_files: int = 0
    continued_files: int = 0
    """Those whose beginning the run already had."""
    mended_files: int = 0
    """Those whose games the run had at another score scale."""
    kept_scales: int = 0
    """Files that keep an earlier import's scale, which is not their format's and was not given."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """Files of other kinds, as `folders.describe_kinds` takes them."""
    bad_records: int = 0
    unread_bytes: int = 0
    known_games: int = 0
    """Games of a merged run that this one had already, from a file or a third run."""
    absent_games: int = 0
    """Games that a merged run once stored, and that its shards no longer give."""
    damaged: list[Path] = field(default_factory=list)
    """Files that were only partly readable."""
    refused: list[Path] = field(default_factory=list)


class FaultLog:
    """Names and counts the faults of one file."""

    def __init__(self, run: RunFolder, report: ImportReport, label: str, size: int) -> None:
        self.count = 0
        self.lost_any = False
        self._report, self._label, self._size = report, label, size
        self._path = run.logs / "import.log"

    def add(self, fault: Fault | Unread) -> None:
        """To the run's import log, and for the first few to the terminal."""
        self.count += 1
        self.lost_any |= not isinstance(fault, MinorFault)
        message = self._unread(fault) if isinstance(fault, Unread) else self._fault(fault)
        record = logging.makeLogRecord({"msg": message, "levelno": logging.INFO})
        self._file.handle(record)
        is_last = isinstance(fault, Truncation) or (isinstance(fault, Unread) and not fault.size)
        if self.count <= FAULTS_SHOWN or is_last:
            log.warning("%s", message)
        elif self.count == FAULTS_SHOWN + 1:
            log.warning("%s has more faults, which are listed in %s", self._label, self._path)

    @cached_property
    def _file(self) -> BoundedLog:
        return BoundedLog(self._path)

    def _fault(self, fault: Fault) -> str:
        lost = not isinstance(fault, MinorFault)
        self._report.bad_records += lost
        return f"{self._label}, {fault.place}: {fault.cause}{'; skipped' if lost else ''}"

    def _unread(self, damage: Unread) -> str:
        size = damage.size or self._size - damage.start
        self._report.unread_bytes += size
        if Path(self._label) not in self._report.damaged[-1:]:
            self._report.damaged.append(Path(self._label))
        return (
            f"{self._label}, record {damage.record}: the file is damaged at byte "
            f"{damage.start:,}, or has another format. {size:,} of its {self._size:,} bytes "
            f"({size / self._size:.0%}) were not read"
        )
