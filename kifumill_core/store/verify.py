"""Checking a run's shards: every checksum, and every game by the rules."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kifumill_core.errors import KifumillError
from kifumill_core.records import NewerFormatError, decode_batch
from kifumill_core.run_folder import RunFolder
from kifumill_core.shogi.replay import check_game
from kifumill_core.store import shards
from kifumill_core.store.frames import Damage, Frame
from kifumill_core.store.ledger import Ledger


class Problem(NamedTuple):
    path: Path
    offset: int
    reason: str
    set_aside_as: Path | None = None


class Verifier:
    """May run beside a trainer. With `repair`, it moves what is damaged to RUN/set-aside."""

    def __init__(self, run: RunFolder, repair: bool = False) -> None:
        self.shards = self.games = self.positions = 0
        """What has been found sound so far."""
        self._run = run
        self._repair = repair
        self._total: int | None = None  # the run's games up to here, unless damage hides that

    def problems(self) -> Iterator[Problem]:
        ledgers = shards.list_ledgers(self._run)
        numbers = shards.list_shards(self._run)
        for number in numbers:
            self.shards += 1
            yield from self._check_shard(shards.shard_path(self._run, number))
        for number in ledgers:
            yield from self._check_ledger(number, ahead=number > max(numbers, default=-1))

    def _check_shard(self, path: Path) -> Iterator[Problem]:
        end = 0
        for found in shards.scan_shard(path):
            if found.start != end or isinstance(found, Damage):
                self._total = None
            end = found.end
            if isinstance(found, Frame):
                yield from self._check_count(path, found)
            if reason := found.reason if isinstance(found, Damage) else self._check_games(found):
                yield from self._confirm(path, found, reason)
        if not path.exists() or path.stat().st_size != end:  # retention, filler or new frames
            self._total = None

    def _check_count(self, path: Path, frame: Frame) -> Iterator[Problem]:
        """Finds what no checksum can: a shard that is gone, or was cut between two frames."""
        before = frame.header.total_games - frame.header.games
        if self._total is not None and before > self._total:
            yield Problem(path, frame.start, _absent(before - self._total))
        self._total = frame.header.total_games

    def _check_games(self, frame: Frame) -> str:
        where = ""
        try:
            games = decode_batch(frame.batch) if frame.batch else []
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
        except NewerFormatError:
            raise
        except KifumillError as error:
            copy = None
            if self._repair:  # the next writer rebuilds it from the shards
                shards.aside_folder(self._run).mkdir(exist_ok=True)
                name = f"{path.name}.{secrets.token_hex(4)}"
                copy = path.rename(shards.aside_folder(self._run) / name)
            yield Problem(path, 0, str(error), copy)
            return
        if ahead and self._total is not None and ledger.games > self._total:
            yield Problem(path, 0, _absent(ledger.games - self._total))


def _absent(games: int) -> str:
    return f"{games:,} games that were stored before this point are gone: restore their shard"
