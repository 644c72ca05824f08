"""Importing one file, or one member of an archive: first it is recognised, then it is read."""

import io
import logging
import time
from collections.abc import Callable, Iterator

import numpy as np

from kifumill.data.imports.reading import MemberBytes, parts_of, text_findings
from kifumill.data.imports.recognition import recognise_binary, recognise_text
from kifumill.data.imports.report import FaultLog, ImportReport
from kifumill_core.formats.archives import Member
from kifumill_core.formats.binary_records import BINARY_FORMATS
from kifumill_core.formats.imported import NO_SKIP, BinaryFindings, ImportedGame, Skip, Unread
from kifumill_core.formats.kifu import Fault
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.sources import Content, Part, SourceLog
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import decode_lines

_COMMIT_PARTS = 8
_COMMIT_SECONDS = 0.5

Opener = Callable[[int], MemberBytes]
"""Gives the member afresh, up to so many bytes."""

log = logging.getLogger(__name__)


class MemberImport:
    """Adds what the run lacks of one member, and enters the outcome in `report`."""

    def __init__(
        self, run: RunFolder, sources: SourceLog, report: ImportReport, member: Member
    ) -> None:
        self._run, self._sources, self._report = run, sources, report
        self._name, self._label, self._extension = member.name, member.label, member.extension
        self._layout = BINARY_FORMATS.get(member.extension)
        self._damage: Unread | None = None  # that ended the reading

    def run(self, first_pass: MemberBytes, reopen: Opener, scale: float) -> None:
        """Raises KifumillError if the member is refused."""
        self._sources.refresh()
        content, skip = self._recognise(stream := first_pass.buffered())
        if first_pass.cut_short:
            log.warning("%s is truncated: what it holds so far is read", self._label)
        if self._sources.mark(content.key) == WHOLE_SOURCE:
            self._report.known_files += 1
            return
        faults = FaultLog(self._run, self._report, self._label, first_pass.size)
        stream = reopen(first_pass.size).buffered()
        games = self._games(self._findings(stream, scale, skip), faults)
        gave_games = self._store(content, parts_of(games, content.key, self._name), skip)
        if not (gave_games or faults.count or skip != NO_SKIP):
            raise KifumillError(f"{self._label} holds no game: check that it is the right file")
        self._report.continued_files += skip != NO_SKIP
        self._report.sound_files += gave_games or not faults.lost_any
        if self._damage and self._damage.sound_bytes:
            # A repaired copy will then be a file that has grown.
            sound, _ = self._recognise(reopen(self._damage.sound_bytes).buffered())
            self._sources.add_parts(sound, [], last=True)

    def _recognise(self, stream: io.BufferedReader) -> tuple[Content, Skip]:
        if not self._layout:
            return recognise_text(decode_lines(stream, self._label), self._sources)
        if (head := stream.peek()) and head.count(0) == len(head) > 1:
            raise KifumillError(
                f"{self._label} begins with {len(head):,} bytes that are all zero, as a failed "
                "copy does, so it was not read: fetch or copy it again"
            )
        return recognise_binary(stream, self._layout, self._sources)

    def _findings(self, stream: io.BufferedReader, scale: float, skip: Skip) -> BinaryFindings:
        if self._layout:
            return self._layout.read(stream, scale, skip)
        return text_findings(self._extension, decode_lines(stream, self._label), scale, skip)

    def _games(
        self, findings: BinaryFindings, faults: FaultLog
    ) -> Iterator[ImportedGame | SinglePositions]:
        for found in findings:
            if isinstance(found, Fault | Unread):
                faults.add(found)
                if isinstance(found, Unread) and found.size is None:
                    self._damage = found
                continue
            if isinstance(found, SinglePositions):
                self._report.value_only += int(np.count_nonzero(found.move_codes == 0))
            yield found

    def _store(self, content: Content, parts: Iterator[Part], skip: Skip) -> bool:
        """Several parts share a transaction, since each costs a flush to the disk."""
        waiting: list[Part] = []
        gave_games, due = False, time.monotonic() + _COMMIT_SECONDS
        for part in parts:
            gave_games = True
            waiting.append(part)
            if len(waiting) == _COMMIT_PARTS or time.monotonic() > due:
                self._commit(content, waiting, last=False)
                waiting, due = [], time.monotonic() + _COMMIT_SECONDS
        # A file that gives nothing is not noted as imported, so it is reported every time.
        if gave_games or skip != NO_SKIP:
            self._commit(content, waiting, last=not self._damage)
        return gave_games

    def _commit(self, content: Content, parts: list[Part], last: bool) -> None:
        added = self._sources.add_parts(content, parts, last=last)
        self._report.games += added.games
        self._report.positions += added.positions
