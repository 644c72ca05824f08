"""Checking a run's shards: every checksum, and every game by the rules."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game_batch import decode_game_batch
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store import extent, shards
from kifumill_core.store.extent import Loss, Place
from kifumill_core.store.frames import Damage, Frame
from kifumill_core.store.ledger import Ledger
from kifumill_core.store.log import ShardLog, read_ledger
from kifumill_core.store.reader import known_losses
from kifumill_core.store.reopening import reopen_lost_game_batches
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import DamagedFileError, NewerFormatError


class Problem(NamedTuple):
    """Something wrong at an offset of a file, and what was done about it."""

    path: Path
    offset: int
    reason: str
    set_aside_as: Path | None = None
    written_off: bool = False

    @property
    def is_left(self) -> bool:
        return not (self.set_aside_as or self.written_off)


class Verifier:
    """May run beside a trainer.

    With `repair`, it moves what is damaged to RUN/set-aside. With `write_off`, games that are gone
    are reported for the last time.
    """

    def __init__(self, run: RunFolder, repair: bool = False, write_off: bool = False) -> None:
        self.shards = self.games = self.positions = 0
        """What has been found sound so far."""
        self.remarks: list[str] = []
        """Games that the run lacks although its shards are in order."""
        self._run = run
        self._repair, self._write_off = repair, write_off
        self._total: int | None = None  # the run's games up to here, unless damage hides that
        self._reached: Place = (0, 0)
        self._losses: list[Loss] = []

    def problems(self) -> Iterator[Problem]:
        """Check the whole run, and give each problem as it is found."""
        found = []
        for problem in self._check_run():
            found.append(problem)
            yield problem
        if found and not any(problem.is_left for problem in found):
            reopen_lost_game_batches(self._run)
        self._remark_on_batches()

    def _check_run(self) -> Iterator[Problem]:
        end, self._losses = extent.read_end(self._run), known_losses(self._run)
        was_cut = end is not None and extent.is_cut(self._run, end)
        ledgers = shards.list_ledgers(self._run)
        numbers = shards.list_shards(self._run)
        later = extent.read_end(self._run)  # retention raises first_shard before it deletes
        expected = later.first_shard if later else min(numbers, default=0)
        for number in numbers:
            if number > expected and self._total is None:
                yield from self._absence(Loss((expected, 0), (number, 0), 0))
            self.shards += 1
            yield from self._check_shard(number)
            expected = max(expected, number + 1)
        if end and not was_cut and not end.live_in and self._total is not None:
            yield from self._check_count((end.shard, end.offset), end.games)
        for number in ledgers:
            yield from self._check_ledger(number, not end and number > max(numbers, default=-1))
        for loss in self._losses:
            if loss.torn:
                path = shards.shard_path(self._run, loss.end[0])
                self.remarks.append(f"{path} lost the end of a stored batch of {loss.games} games")
            elif not loss.written_off:
                yield self._report(loss, loss.start, "the shards were cut or cleared here")

    def _check_shard(self, number: int) -> Iterator[Problem]:
        path, end = shards.shard_path(self._run, number), 0
        for found in shards.scan_shard(path):
            if found.start != end or isinstance(found, Damage):
                self._total = None
            end = found.end
            if isinstance(found, Frame):
                before = found.header.total_games - found.header.games
                yield from self._check_count((number, found.start), before)
                self._total, self._reached = found.header.total_games, (number, end)
            if reason := found.reason if isinstance(found, Damage) else self._check_games(found):
                yield from self._confirm(path, found, reason)
        if shards.shard_size(self._run, number) != end:  # retention, filler or new frames
            self._total = None

    def _check_count(self, place: Place, games: int) -> Iterator[Problem]:
        """Finds what no checksum can: a shard that is gone, or was cut between two frames."""
        if self._total is not None and games > self._total:
            yield from self._absence(Loss(self._reached, place, games - self._total))

    def _absence(self, loss: Loss) -> Iterator[Problem]:
        """A cut that a writer stepped over is reported by its record, and not again here."""
        recorded = (each for each in extent.read_losses(self._run) if not each.torn)
        if not any(_explains(each, loss) for each in recorded):
            yield self._report(loss, loss.end, "")

    def _report(self, loss: Loss, place: Place, cause: str) -> Problem:
        if self._write_off:
            with ShardLog(self._run, StorageSettings()).transaction():  # which steps over a cut
                extent.record_loss(self._run, msgspec.structs.replace(loss, written_off=True))
        reason = _absent(loss.games)
        if cause:
            reason = f"{cause}, and {loss.games:,} stored games are gone: restore their shards"
        path = shards.shard_path(self._run, place[0])
        return Problem(path, place[1], reason, written_off=self._write_off)

    def _remark_on_batches(self) -> None:
        ledger = read_ledger(self._run)
        if ledger.missing_batches:
            self.remarks.append(
                f"{ledger.missing_batches:,} batches left their spools but are not in the run"
            )
        if ledger.rejected_batches:
            self.remarks.append(
                f"{ledger.rejected_batches:,} batches were rejected: see the spools' `rejected`"
            )

    def _check_games(self, frame: Frame) -> str:
        where = ""
        try:
            games = decode_game_batch(frame.batch) if frame.batch else []
            for game in games:
                where = f"game {game.id}: "
                check_game(game)
        except NewerFormatError:
            raise
        except KifumillError as error:
            return f"{where}{error}"
        self.games += len(games)
        self.positions += sum(map(len, games))
        return ""

    def _confirm(self, path: Path, found: Frame | Damage, reason: str) -> Iterator[Problem]:
        """Look again under the lock: a write that was under way looks like a torn tail."""
        with ExitStack() as stack:
            with suppress(*(() if self._repair else (OSError,))):  # a read-only run has no writer
                stack.enter_context(shards.write_lock(self._run))
            if next(shards.scan_shard(path, found.start), None) != found:
                return
            copy = None
            if self._repair:
                copy = shards.set_aside(self._run, path, found.start, found.end)
        yield Problem(path, found.start, reason, copy)

    def _check_ledger(self, number: int, ahead: bool) -> Iterator[Problem]:
        path = shards.ledger_path(self._run, number)
        try:
            ledger = Ledger.decode(path.read_bytes())
        except FileNotFoundError:
            return
        except DamagedFileError as error:
            copy = None
            if self._repair:  # the next writer rebuilds it from the shards
                self._run.set_aside.mkdir(exist_ok=True)
                name = f"{path.name}.{secrets.token_hex(4)}"
                copy = path.rename(self._run.set_aside / name)
            yield Problem(path, 0, str(error), copy)
            return
        if ahead and self._total is not None and ledger.games > self._total:
            yield Problem(path, 0, _absent(ledger.games - self._total))


def _explains(record: Loss, absence: Loss) -> bool:
    if absence.games:
        return record.written_off and record.end == absence.end
    ends_there = absence.end[0] - 1 <= record.end[0] <= absence.end[0]
    return ends_there and record.start[0] <= absence.start[0]


def _absent(games: int) -> str:
    count = f"{games:,} games" if games else "games"
    return f"{count} that were stored before this point are gone: restore their shard"
