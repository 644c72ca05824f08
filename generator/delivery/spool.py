"""A worker's games on its own disk: finished ones until their ack, and unfinished ones.

Any thread may `add`. The spool's own thread writes what was added, once a second. One thread saves
the unfinished games. docs/delivery.md explains why no game can be finished twice.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Self

from generator.delivery.outbox import Outbox
from generator.delivery.saved_games import SavedGames
from generator.delivery.spool_folders import (
    default_root,
    holds_game_batches,
    holds_games,
    usable_spools,
)
from generator.delivery.spool_lock import SpoolBusyError, SpoolLock, unused_folders
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import (
    GameBatchError,
    decode_game_batch,
    encode_game_batch,
    group_games,
    read_header,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import remove_drafts
from kifumill_core.system.versioned_json import NewerFormatError
from kifumill_core.transport.wire import GameBatchId

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0
_STOCK_SECONDS = 5.0
_SMALL_OUTBOX = 1000
"""A larger one is listed only when something is amiss."""
_ADOPT_SECONDS = 30.0
_SPOOLS_A_LOOK = 8


class Spool:
    """Locks `folder` for the run `run_id`, until `close`. Raises `SpoolBusyError` if it is held."""

    def __init__(self, folder: Path, run_id: str, settings: DeliverySettings) -> None:
        self.run_id = run_id
        self._settings = settings
        self._added: deque[Game] = deque()  # not yet on disk
        self._writing = threading.RLock()
        self._unpublished: GameBatchId | None = None  # on disk, its saved copies not yet retired
        self._fault = ""
        self._was_away = self._is_stopping = False
        self._rejected_bytes = 0
        self._neighbours: list[Path] = []  # not yet looked at in this lap
        self._wanted: deque[list[tuple[GameBatchId, int]]] = deque(maxlen=1)
        self._next_stock = time.monotonic() + _STOCK_SECONDS
        self._closing = threading.Event()
        with ExitStack() as stack:
            self._lock = stack.enter_context(closing(SpoolLock(folder)))
            self._saved = SavedGames(folder, run_id)
            remove_drafts(folder)
            self.outbox = Outbox(folder, settings.keep_delivered)
            self.outbox.is_in_place = self._lock.is_in_place
            self._retire_last_batches()
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._keep_flushing, name="spool", daemon=True)
        self._thread.start()

    @classmethod
    def claim(cls, root: Path, run_id: str, settings: DeliverySettings) -> Self:
        """Lock a spool of this run under `root`: an orphan first, then an idle or a new one."""
        existing = sorted(usable_spools(root), key=lambda each: (not holds_games(each), each))
        for folder in chain(existing, unused_folders(root)):
            try:
                spool = cls(folder, run_id, settings)
            except SpoolBusyError:
                continue
            except KifumillError as error:
                if holds_games(folder):
                    log.warning("passing over a spool that holds games: %s", error)
                continue
            spool._lock.root = root
            return spool
        raise AssertionError("there is always another number")

    @property
    def folder(self) -> Path:
        return self._lock.folder

    @property
    def id(self) -> str:
        """Stays the same from one worker to the next."""
        return self._saved.spool_id

    def add(self, game: Game) -> None:
        """Take a finished game. It is on disk within about a second."""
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
                    self._saved.note_finished([self._added.popleft().id for _ in group])
                    self._publish()
            except (OSError, GameBatchError, MemoryError) as error:
                reason = getattr(error, "strerror", None) or str(error) or "there is no memory"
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
            return self._saved.load()

    def save_unfinished(self, games: Sequence[Game]) -> bool:
        """Replace the saved games. `games` must have been listed after the last save returned."""
        with self._writing:
            # A game that is in neither file yet must keep its old copy.
            if not self.flush():
                log.error("could not save the unfinished games: %s", self._fault)
                return False
            try:
                self._saved.save(games)
            except OSError as error:
                log.error("could not save the unfinished games in %s: %s", self.folder, error)
                return False
            return True

    def take_stock_soon(self) -> None:
        """Have the next flush compare the outbox with its folder."""
        self._next_stock = 0.0

    def bring_back(self, spans: list[tuple[GameBatchId, int]]) -> None:
        """Send again, soon, those of the batches that `delivery.keep_delivered` has kept."""
        self._wanted.append(spans)

    def adopt_orphans(self) -> None:
        """Take over the batches of spools beside this one that no worker holds.

        A call passes over only a few others, so a cluster's work grows no faster than its size.
        """
        if self._lock.root and not self._neighbours:
            self._neighbours = list(set(usable_spools(self._lock.root)) - {self.folder})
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
            saved = set() if self._lock.is_deleted() else self._saved.ids
            if self._unpublished:
                return  # its games' saved copies are retired by finding it last in its stream
            free = [game for game in self._added if game.id not in saved]
            self._added = deque(game for game in self._added if game.id in saved)
            for group in group_games(free):
                self.outbox.publish(self.outbox.hold(encode_game_batch(group)))

    def close(self) -> None:
        """Write what is left and let go of the folder. Raises KifumillError if games are lost."""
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
            again = sum(game.id in self._saved.ids for game in self._added)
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
            with suppress(OSError, MemoryError):  # as when a folder is cleared; we come by again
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
            self.outbox.spool = self.folder
            self._saved.move_to(self.folder)
            self.outbox.receipts.save(self.folder, everything=True)
            self._was_away, self._next_stock = False, 0.0
            log.warning("the spool %s is in use again", self.folder)
        is_due = len(self.outbox) < _SMALL_OUTBOX and time.monotonic() >= self._next_stock
        if is_due or not self._next_stock:
            self._next_stock = time.monotonic() + _STOCK_SECONDS
            self.outbox.take_stock()

    def _bring_back(self, spans: list[tuple[GameBatchId, int]]) -> None:
        with self._writing:
            if count := self.outbox.bring_back(spans):
                log.warning("sending again %d delivered batches that the run has lost", count)
                self.outbox.take_stock()

    def _adopt(self, folder: Path) -> bool:
        if holds_game_batches(folder):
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

    def _publish(self) -> None:
        """A batch is the proof that its games are over, so it may leave only once that is noted."""
        self._saved.write_retired()
        if self._unpublished:
            self.outbox.publish(self._unpublished)
            self._unpublished = None

    def _retire_last_batches(self) -> None:
        """A kill may have come between the writing of a stream's last batch and `_publish`."""
        for batch_id in self.outbox.last_of_each_stream():
            with suppress(GameBatchError, NewerFormatError):
                self._saved.note_finished(
                    [game.id for game in decode_game_batch(self.outbox.read(batch_id))]
                )
        self._publish()
