"""A worker's games on its own disk: finished ones until their ack, and unfinished ones.

Any thread may `add`. The spool's own thread writes what was added, once a second. One thread saves
the unfinished games. docs/delivery.md explains why no game can be finished twice.
"""

import logging
import os
import random
import secrets
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Self

import msgspec

from generator.delivery.outbox import Outbox
from generator.delivery.spool_lock import SpoolBusyError, SpoolLock, unused_folders
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import (
    GameBatchError,
    decode_game_batch,
    encode_game_batch,
    group_games,
    read_header,
    split_game_batches,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import remove_drafts, sync_folder, write_atomic
from kifumill_core.system.versioned_json import NewerFormatError, read_stored, write_stored
from kifumill_core.transport.wire import GameBatchId

log = logging.getLogger(__name__)

SPOOL_FORMAT = 1
_FLUSH_SECONDS = 1.0
_STOCK_SECONDS = 5.0
_SMALL_OUTBOX = 1000
"""A larger one is listed only when something is amiss."""
_ADOPT_SECONDS = 30.0
_SPOOLS_A_LOOK = 8


class _State(msgspec.Struct):
    format: int
    run: str
    retired: list[str] = []
    """Games in `unfinished.kmb` that have since been finished and spooled."""
    id: str = ""
    """Tells a backup of this spool from another spool."""


class Spool:
    def __init__(self, folder: Path, run_id: str, settings: DeliverySettings) -> None:
        self.run_id = run_id
        self._settings = settings
        self._added: deque[Game] = deque()  # not yet on disk
        self._writing = threading.RLock()
        self._unpublished: GameBatchId | None = (
            None  # on disk, its games' saved copies not yet retired
        )
        self._finished: set[str] = set()  # since the last save began
        self._finished_before: set[str] = set()
        self._inherited: list[Game] = []  # of another spool that came to lie in our place
        self._fault = ""
        self._was_away = self._is_stopping = False
        self._rejected_bytes = 0
        self._neighbours: list[Path] = []  # not yet looked at in this lap
        self._wanted: deque[list[tuple[GameBatchId, int]]] = deque(maxlen=1)
        self._next_stock = time.monotonic() + _STOCK_SECONDS
        self._closing = threading.Event()
        with ExitStack() as stack:
            self._lock = stack.enter_context(closing(SpoolLock(folder)))
            state = _open_state(folder, run_id)
            self._id, self._retired = state.id or secrets.token_hex(8), set(state.retired)
            self._retired_unwritten = False
            remove_drafts(folder)
            self.outbox = Outbox(folder, settings.keep_delivered)
            self.outbox.is_in_place = self._lock.is_in_place
            self._unfinished = self.load_unfinished()  # as last saved
            self._saved = {game.id for game in self._unfinished}
            self._retire_last_batches()
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._keep_flushing, name="spool", daemon=True)
        self._thread.start()

    @classmethod
    def claim(cls, root: Path, run_id: str, settings: DeliverySettings) -> Self:
        """Lock a spool of this run under `root`: an orphan first, then an idle or a new one."""
        existing = sorted(root.glob("spool-*/"), key=lambda each: (not _holds_games(each), each))
        for folder in chain(existing, unused_folders(root)):
            try:
                spool = cls(folder, run_id, settings)
            except SpoolBusyError:
                continue
            except KifumillError as error:
                if _holds_games(folder):
                    log.warning("passing over a spool that holds games: %s", error)
                continue
            spool._lock.root = root
            return spool
        raise AssertionError("there is always another number")

    @property
    def folder(self) -> Path:
        return self._lock.folder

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
                self._keep_place()
                self._publish()
                for group in group_games(self._added.copy()):
                    self._unpublished = self.outbox.write(encode_game_batch(group))
                    self._note_finished([self._added.popleft().id for _ in group])
                    self._publish()
            except (OSError, GameBatchError) as error:
                reason = getattr(error, "strerror", None) or error
                self._fault = f"cannot write to the spool {self.folder}: {reason}"
                self._next_stock = 0.0
                return False
            except KifumillError as error:
                self._fault = str(error)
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
            playing = [game for game in (*games, *self._inherited) if game.id not in finished]
            ids = {game.id for game in playing}
            self._saved |= ids  # if the write fails, either file may be the one that stays
            try:
                _write_unfinished(self.folder, playing)
            except OSError as error:
                log.error("could not save the unfinished games in %s: %s", self.folder, error)
                return False
            self._unfinished, self._saved, self._retired = playing, ids, set()
            return True

    def take_stock_soon(self) -> None:
        self._next_stock = 0.0

    def bring_back(self, spans: list[tuple[GameBatchId, int]]) -> None:
        """Send again, soon, those of the batches that `delivery.keep_delivered` has kept."""
        self._wanted.append(spans)

    def adopt_orphans(self) -> None:
        """Take over the batches of spools beside this one that no worker holds.

        A call passes over only a few others, so a cluster's work grows no faster than its size.
        """
        if self._lock.root and not self._neighbours:
            self._neighbours = list(set(self._lock.root.glob("spool-*/")) - {self.folder})
            random.shuffle(self._neighbours)
        passed = 0
        while self._neighbours and passed < _SPOOLS_A_LOOK and not self._closing.is_set():
            passed += not self._adopt(self._neighbours.pop())

    def prepare_to_stop(self, patience: float) -> None:
        """Wait a little for a spool that is away, and then begin it again if that is safe."""
        deadline = time.monotonic() + patience
        while not self.flush() and self._was_away and time.monotonic() < deadline:
            time.sleep(0.1)
        self._is_stopping = True

    def send_from_memory(self) -> None:
        """For a stop: hand the uplink the games that cannot be written.

        One with a saved copy stays back, since the next worker will finish that copy.
        """
        with self._writing:
            if self.flush():
                return
            saved = set() if self._lock.is_deleted() else self._saved
            if self._unpublished:
                return  # its games' saved copies are retired by finding it last in its stream
            free = [game for game in self._added if game.id not in saved]
            self._added = deque(game for game in self._added if game.id in saved)
            for group in group_games(free):
                self.outbox.publish(self.outbox.hold(encode_game_batch(group)))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with self._resources:
            self._is_stopping = True
            if self.outbox.copies():
                self.take_stock_soon()
            self.send_from_memory()
            stranded = self.outbox.copies()
            self.outbox.close()
        lost = len(self._added) + (self._rescue(stranded) if stranded else 0)
        if lost:
            again = sum(game.id in self._saved for game in self._added)
            detail = f" ({again} will be played again from their last save)" if again else ""
            raise KifumillError(f"{lost} finished games are lost{detail}: {self._fault}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep_flushing(self) -> None:
        next_adoption = time.monotonic() + _ADOPT_SECONDS
        while not self._closing.wait(_FLUSH_SECONDS):
            is_idle = not len(self.outbox)
            is_writable = self.flush()
            with suppress(OSError):  # someone is clearing a folder; we come by again
                rejected = self.folder.glob("rejected/*/*.kmb")
                self._rejected_bytes = sum(path.stat().st_size for path in rejected)
                if is_writable and self._wanted:
                    self._bring_back(self._wanted.pop())
                if is_writable and is_idle and time.monotonic() >= next_adoption:
                    next_adoption = time.monotonic() + _ADOPT_SECONDS
                    self.adopt_orphans()

    def _keep_place(self) -> None:
        """Raises while the spool is away. Whatever then lies in its place is brought up to date."""
        if self._was_away or not self._lock.is_in_place():
            self._was_away = True
            self._lock.regain(hurry=self._is_stopping)
            self._move_in()
            self._was_away, self._next_stock = False, 0.0
            log.warning("the spool %s is in use again", self.folder)
        is_due = len(self.outbox) < _SMALL_OUTBOX and time.monotonic() >= self._next_stock
        if is_due or not self._next_stock:
            self._next_stock = time.monotonic() + _STOCK_SECONDS
            self.outbox.take_stock()

    def _move_in(self) -> None:
        """A backup's saved games have been played on since, so ours take their place."""
        self.outbox.spool = self.folder
        found = _open_state(self.folder, self.run_id, self._id)
        if found.id not in ("", self._id):
            known = {*found.retired, *self._saved}
            theirs = [game for game in _read_unfinished(self.folder) if game.id not in known]
            self._inherited += theirs
            self._unfinished += theirs
            self._saved |= {game.id for game in theirs}
        playing = [game for game in self._unfinished if game.id not in self._retired]
        _write_unfinished(self.folder, playing)
        self._retired_unwritten = True
        self.outbox.receipts.save(self.folder, everything=True)

    def _bring_back(self, spans: list[tuple[GameBatchId, int]]) -> None:
        with self._writing:
            if count := self.outbox.bring_back(spans):
                log.warning("sending again %d delivered batches that the run has lost", count)
                self.outbox.take_stock()

    def _adopt(self, folder: Path) -> bool:
        if any(folder.glob("outbox/*/*.kmb")):
            with suppress(KifumillError), Spool(folder, self.run_id, self._settings) as orphan:
                if orphan.flush():
                    log.info("adopting %d batches from %s", len(orphan.outbox), folder)
                    with self._writing:
                        self.outbox.take_over(orphan.outbox)
                        self.outbox.take_stock()
                    return True
        return False

    def _rescue(self, batches: dict[GameBatchId, bytes]) -> int:
        """Leave batches that are in memory only in a spool on another path. Returns games lost."""
        try:
            with Spool.claim(default_root("://"), self.run_id, self._settings) as other:
                for batch_id, batch in batches.items():
                    other.outbox.put(batch_id, batch)
        except OSError:
            return sum(read_header(batch).games for batch in batches.values())
        log.error(
            "%s. %d batches are in %s instead: start a worker with that --spool to deliver them",
            *(self._fault, len(batches), other.folder),
        )
        return 0

    def _note_finished(self, ids: list[str]) -> None:
        self._finished.update(ids)
        if retired := self._saved.intersection(ids) - self._retired:
            self._retired |= retired
            self._retired_unwritten = True

    def _publish(self) -> None:
        """A batch is the proof that its games are over, so it may leave only once that is noted."""
        if self._retired_unwritten:
            retired = sorted(self._retired)
            _write_state(self.folder, _State(SPOOL_FORMAT, self.run_id, retired, self._id))
            self._retired_unwritten = False
        if self._unpublished:
            self.outbox.publish(self._unpublished)
            self._unpublished = None

    def _retire_last_batches(self) -> None:
        """A kill may have come between the writing of a stream's last batch and `_publish`."""
        for batch_id in self.outbox.last_of_each_stream():
            with suppress(GameBatchError, NewerFormatError):
                self._note_finished(
                    [game.id for game in decode_game_batch(self.outbox.read(batch_id))]
                )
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
    return [game.id for path in paths for game in decode_game_batch(path.read_bytes())]


def _open_state(folder: Path, run_id: str, spool_id: str = "") -> _State:
    """`spool_id` is that of the spool which was here, if the folder is being begun again."""
    path = folder / "spool.json"
    if not path.exists() and (spool_id or not _holds_games(folder)):
        _write_state(folder, _State(SPOOL_FORMAT, run_id, id=spool_id or secrets.token_hex(8)))
        sync_folder(folder.parent)
    if (state := read_stored(path, _State, SPOOL_FORMAT, "restore it")) is None:
        raise KifumillError(f"{path} is missing: restore it")
    if state.run != run_id:
        raise KifumillError(
            f"the spool {folder} belongs to another run ({state.run}, not {run_id}) and is left "
            "as it is: connect to that run, or choose another --spool"
        )
    return state


def _write_state(folder: Path, state: _State) -> None:
    write_stored(folder / "spool.json", state)


def _holds_games(folder: Path) -> bool:
    return (folder / "unfinished.kmb").exists() or any(folder.glob("outbox/*/*.kmb"))


def _write_unfinished(folder: Path, games: Sequence[Game]) -> None:
    path = folder / "unfinished.kmb"
    if games:
        write_atomic(path, b"".join(map(encode_game_batch, group_games(games))))
    else:
        path.unlink(missing_ok=True)
        sync_folder(folder)


def _read_unfinished(folder: Path) -> Iterator[Game]:
    path = folder / "unfinished.kmb"
    offset = 0
    for batch in split_game_batches(path.read_bytes() if path.exists() else b""):
        try:
            yield from decode_game_batch(batch)
        except GameBatchError as error:
            copy = folder / f"damaged-{zlib.crc32(batch):08x}.bin"
            if not copy.exists():
                write_atomic(copy, batch)
                log.warning("%s: damage at offset %d (%s), kept in %s", path, offset, error, copy)
        offset += len(batch)
