"""A worker's games on its own disk: finished ones until their ack, and unfinished ones.

Any thread may `add`. The spool's own thread writes what was added, once a second. One thread saves
the unfinished games. docs/delivery.md explains why no game can be finished twice.
"""

import logging
import os
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from generator.outbox import Outbox
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.errors import KifumillError
from kifumill_core.files import remove_drafts, sync_folder, try_lock, write_atomic
from kifumill_core.game import Game
from kifumill_core.records import (
    BatchError,
    NewerFormatError,
    decode_batch,
    encode_batch,
    group_games,
    split_batches,
)
from kifumill_core.wire import BatchId

log = logging.getLogger(__name__)

SPOOL_FORMAT = 1
_FLUSH_SECONDS = 1.0


class SpoolBusyError(KifumillError):
    """Another worker holds the spool's lock."""


class _State(msgspec.Struct):
    format: int
    run: str
    retired: list[str] = []
    """Games in `unfinished.kmb` that have since been finished and spooled."""


class Spool:
    def __init__(self, folder: Path, run_id: str, settings: DeliverySettings) -> None:
        self.folder = folder
        self.run_id = run_id
        self._settings = settings
        self._root: Path | None = None
        self._added: deque[Game] = deque()  # not yet on disk
        self._writing = threading.RLock()
        self._unpublished: BatchId | None = None  # on disk, its games' saved copies not yet retired
        self._retired_unwritten = False
        self._finished: set[str] = set()  # since the last save began
        self._finished_before: set[str] = set()
        self._fault = ""
        self._rejected_bytes = 0
        self._closing = threading.Event()
        with ExitStack() as stack:
            stack.enter_context(_lock(folder))
            self._retired = set(_open_state(folder, run_id).retired)
            remove_drafts(folder)
            self.outbox = Outbox(folder, settings.keep_delivered)
            self._saved = {game.id for game in self.load_unfinished()}
            self._retire_last_batches()
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._keep_flushing, name="spool", daemon=True)
        self._thread.start()

    @classmethod
    def claim(cls, root: Path, run_id: str, settings: DeliverySettings) -> Self:
        """Lock a spool of this run under `root`: an orphan first, then an idle or a new one."""
        existing = sorted(root.glob("spool-*/"), key=lambda each: (not _holds_games(each), each))
        fresh = (root / f"spool-{number:03d}" for number in count())
        for folder in chain(existing, (each for each in fresh if not each.exists())):
            try:
                spool = cls(folder, run_id, settings)
            except SpoolBusyError:
                continue
            except KifumillError as error:
                if _holds_games(folder):
                    log.warning("passing over a spool that holds games: %s", error)
                continue
            spool._root = root
            return spool
        raise AssertionError("there is always another number")

    def add(self, game: Game) -> None:
        self._added.append(game)

    @property
    def blocked(self) -> str:
        """Why play must pause, or nothing."""
        if self._fault:
            return self._fault
        if self.outbox.size + self._rejected_bytes < self._settings.spool_mb * 2**20:
            return ""
        full = f"the spool {self.folder} is full (delivery.spool_mb = {self._settings.spool_mb:g})"
        if self._rejected_bytes > self.outbox.size:
            return f"{full} of batches that the trainer rejected: clear its `rejected` folder"
        return f"{full}: play goes on when the trainer takes its games"

    @property
    def empty(self) -> bool:
        """Whether every game that was added has been acknowledged or rejected."""
        with self._writing:
            return not (self._added or self._unpublished or len(self.outbox))

    def flush(self) -> bool:
        """Make the added games durable. On failure they stay in memory and `blocked` says why."""
        with self._writing:
            try:
                self._publish()
                for group in group_games(self._added.copy()):
                    self._unpublished = self.outbox.write(encode_batch(group))
                    self._note_finished([self._added.popleft().id for _ in group])
                    self._publish()
            except (OSError, BatchError) as error:
                reason = getattr(error, "strerror", None) or error
                self._fault = f"cannot write to the spool {self.folder}: {reason}"
                return False
            self._fault = ""
            return True

    def load_unfinished(self) -> list[Game]:
        """The saved games that have not been finished since."""
        with self._writing:
            return [game for game in _read_unfinished(self.folder) if game.id not in self._retired]

    def save_unfinished(self, games: Sequence[Game]) -> bool:
        """Replace the saved games. `games` must have been listed after the last save returned."""
        with self._writing:
            # A game that is in neither file yet must keep its old copy.
            if not self.flush():
                log.error("could not save the unfinished games: %s", self._fault)
                return False
            # A list may still show a game that has just finished, until one list has not.
            finished = self._finished | (self._finished_before & {game.id for game in games})
            self._finished, self._finished_before = set(), finished
            playing = [game for game in games if game.id not in finished]
            ids = {game.id for game in playing}
            self._saved |= ids  # if the write fails, either file may be the one that stays
            try:
                _write_unfinished(self.folder, playing)
            except OSError as error:
                log.error("could not save the unfinished games in %s: %s", self.folder, error)
                return False
            self._saved, self._retired = ids, set()
            return True

    def adopt_orphans(self) -> None:
        """Take over the batches of the spools beside this one that no worker holds."""
        for folder in self._root.glob("spool-*/") if self._root else ():
            if folder != self.folder and any(folder.glob("outbox/*/*.kmb")):
                with suppress(KifumillError), Spool(folder, self.run_id, self._settings) as orphan:
                    if orphan.flush():
                        log.info("adopting %d batches from %s", len(orphan.outbox), folder)
                        self.outbox.take_over(orphan.outbox)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with self._resources:
            self.flush()
            self.outbox.close()
        if self._added:
            raise KifumillError(f"{len(self._added)} finished games are lost: {self._fault}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep_flushing(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            self.flush()
            with suppress(OSError):  # someone is clearing the folder
                rejected = self.folder.glob("rejected/*/*.kmb")
                self._rejected_bytes = sum(path.stat().st_size for path in rejected)

    def _note_finished(self, ids: list[str]) -> None:
        self._finished.update(ids)
        if retired := self._saved.intersection(ids) - self._retired:
            self._retired |= retired
            self._retired_unwritten = True

    def _publish(self) -> None:
        """A batch is the proof that its games are over, so it may leave only once that is noted."""
        if self._retired_unwritten:
            _write_state(self.folder, _State(SPOOL_FORMAT, self.run_id, sorted(self._retired)))
            self._retired_unwritten = False
        if self._unpublished:
            self.outbox.publish(self._unpublished)
            self._unpublished = None

    def _retire_last_batches(self) -> None:
        """A kill may have come between the writing of a stream's last batch and `_publish`."""
        for batch_id in self.outbox.last_of_each_stream():
            with suppress(BatchError):
                self._note_finished([game.id for game in decode_batch(self.outbox.read(batch_id))])
        self._publish()


def default_root(target: str) -> Path:
    """Where spools lie when the user names none: in the run folder, if the worker has it."""
    if "://" not in target:
        return Path(target) / "spools"
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "kifumill" / "spools"


def spooled_ids(folder: Path) -> list[str]:
    """The games in every batch file under a spool, or under a folder of spools.

    With `delivery.keep_delivered` that is every game ever spooled there, since a batch file then
    only ever moves, by one rename. No worker may be running.
    """
    paths = [path for path in sorted(folder.rglob("*.kmb")) if path.stem.isdigit()]
    return [game.id for path in paths for game in decode_batch(path.read_bytes())]


def _lock(folder: Path) -> BinaryIO:
    if folder.exists() and not folder.is_dir():
        raise KifumillError(f"{folder} is a file: give a folder for the spool")
    folder.mkdir(parents=True, exist_ok=True)
    lock = try_lock(folder / "lock")
    if lock is None:
        raise SpoolBusyError(f"another worker is using the spool {folder}: give each its own")
    return lock


def _open_state(folder: Path, run_id: str) -> _State:
    path = folder / "spool.json"
    if not path.exists() and not _holds_games(folder):
        _write_state(folder, _State(SPOOL_FORMAT, run_id))
        sync_folder(folder.parent)
    try:
        state = msgspec.json.decode(path.read_bytes(), type=_State)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        raise KifumillError(f"{path} is missing or damaged: restore it") from None
    if state.format > SPOOL_FORMAT:
        raise NewerFormatError(f"{folder} has spool format {state.format}: upgrade kifumill")
    if state.run != run_id:
        raise KifumillError(
            f"the spool {folder} belongs to another run ({state.run}, not {run_id}) and is left "
            "as it is: connect to that run, or choose another --spool"
        )
    return state


def _write_state(folder: Path, state: _State) -> None:
    write_atomic(folder / "spool.json", msgspec.json.encode(state))


def _holds_games(folder: Path) -> bool:
    return (folder / "unfinished.kmb").exists() or any(folder.glob("outbox/*/*.kmb"))


def _write_unfinished(folder: Path, games: Sequence[Game]) -> None:
    path = folder / "unfinished.kmb"
    if games:
        write_atomic(path, b"".join(map(encode_batch, group_games(games))))
    else:
        path.unlink(missing_ok=True)
        sync_folder(folder)


def _read_unfinished(folder: Path) -> Iterator[Game]:
    path = folder / "unfinished.kmb"
    offset = 0
    for batch in split_batches(path.read_bytes() if path.exists() else b""):
        try:
            yield from decode_batch(batch)
        except NewerFormatError:
            raise
        except BatchError as error:
            copy = folder / f"damaged-{zlib.crc32(batch):08x}.bin"
            if not copy.exists():
                write_atomic(copy, batch)
                log.warning("%s: damage at offset %d (%s), kept in %s", path, offset, error, copy)
        offset += len(batch)
