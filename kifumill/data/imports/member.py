"""Importing one file, or one member of an archive: first it is recognised, then it is read."""

import io
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from kifumill.data.imports.reading import MemberBytes, Rereading, parts_of
from kifumill.data.imports.recognition import Recognised, recognise_binary, recognise_text
from kifumill.data.imports.report import FaultLog, ImportReport
from kifumill.data.imports.scales import Offer, ScaleKeeper
from kifumill_core.formats.imported import NO_SKIP, BinaryFindings, ImportedGame, Skip, Unread
from kifumill_core.formats.packing.archives import Member
from kifumill_core.formats.teacher.base import HEAD_BYTES
from kifumill_core.formats.teacher.table import FORMATS
from kifumill_core.formats.text.kifu import Fault
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.rescaling import FileScale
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
        self._format = FORMATS.get(member.extension)
        self._damage: Unread | None = None  # the damage at which reading had to stop

    def run(self, first_pass: MemberBytes, reopen: Opener, offer: Offer) -> None:
        """Raises KifumillError if the member is refused."""
        self._sources.refresh()
        content, skip, earlier = self._recognise(first_pass.buffered())
        if first_pass.cut_short:
            log.warning("%s is truncated: what it holds so far is read", self._label)
        again = Rereading(self._label, self._extension, partial(reopen, first_pass.size))
        keeper = ScaleKeeper(self._run, self._sources, self._report)
        scale, mended = keeper.settle(again, content.key, earlier, offer)
        if self._sources.mark(content.key) == WHOLE_SOURCE:
            self._report.known_files += not mended
            return
        faults = FaultLog(self._run, self._report, self._label, first_pass.size)
        games = self._games(again.findings(scale.stored, skip), faults)
        gave_games = self._store(content, parts_of(games, content.key, self._name), skip, scale)
        if not (gave_games or faults.count or skip != NO_SKIP):
            raise KifumillError(f"{self._label} holds no game: check that it is the right file")
        self._report.continued_files += skip != NO_SKIP
        self._report.sound_files += gave_games or not faults.lost_any
        if self._damage and self._damage.sound_bytes:
            # With its sound beginning noted, a repaired copy counts as a file that has grown.
            sound = self._recognise(reopen(self._damage.sound_bytes).buffered())
            self._sources.add_sound_beginning(sound.content, content)

    def _recognise(self, stream: io.BufferedReader) -> Recognised:
        if not self._format:
            return recognise_text(decode_lines(stream, self._label, quiet=True), self._sources)
        self._format.check_head(stream.peek()[:HEAD_BYTES], self._label)
        return recognise_binary(stream, self._sources)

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

    def _store(self, content: Content, parts: Iterator[Part], skip: Skip, scale: FileScale) -> bool:
        """Several parts share a transaction, since each costs a flush to the disk."""
        waiting: list[Part] = []
        gave_games, due = False, time.monotonic() + _COMMIT_SECONDS
        for part in parts:
            gave_games = True
            waiting.append(part)
            if len(waiting) == _COMMIT_PARTS or time.monotonic() > due:
                self._commit(content, waiting, scale, last=False)
                waiting, due = [], time.monotonic() + _COMMIT_SECONDS
        # A file that gives nothing is not noted as imported, so it is reported every time.
        if gave_games or skip != NO_SKIP:
            self._commit(content, waiting, scale, last=not self._damage)
        return gave_games

    def _commit(self, content: Content, parts: list[Part], scale: FileScale, last: bool) -> None:
        added = self._sources.add_parts(content, parts, last=last, scale=scale)
        self._report.games += added.games
        self._report.positions += added.positions
