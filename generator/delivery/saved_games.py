"""A spool's unfinished games, and the record of which of them have since been finished.

A game must never be both delivered and played on. `unfinished.kmb` is rewritten only now and then,
so a saved game that finishes meanwhile is listed as retired in `spool.json` before it is sent.
The spool calls all of this under its own lock.
"""

import logging
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from generator.delivery.spool_folders import holds_games
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import (
    GameBatchError,
    decode_game_batch,
    encode_game_batch,
    group_games,
    split_game_batches,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_there, sync_folder, write_atomic
from kifumill_core.system.versioned_json import read_stored, write_stored

SPOOL_FORMAT = 1

log = logging.getLogger(__name__)


class _State(msgspec.Struct):
    format: int
    run: str
    retired: list[str] = []
    """Games in `unfinished.kmb` that have since been finished and spooled."""
    id: str = ""
    """Tells a backup of this spool from another spool."""


class SavedGames:
    """Opens the spool in `folder`, or begins one. Raises KifumillError if it is another run's."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder, self._run_id = folder, run_id
        state = _open_state(folder, run_id)
        self.spool_id = state.id or secrets.token_hex(8)
        self._retired = set(state.retired)
        self._is_state_stale = not state.id
        self._finished: set[str] = set()  # since the last save began
        self._finished_before: set[str] = set()
        self._inherited: list[Game] = []  # of another spool that came to lie in our place
        self._games = self.load()  # as last saved
        self.ids = {game.id for game in self._games}
        """Of the games that may have a saved copy."""

    def load(self) -> list[Game]:
        """The saved games that have not been finished since."""
        return [game for game in _read_unfinished(self._folder) if game.id not in self._retired]

    def save(self, games: Sequence[Game]) -> None:
        """Replace the saved games. Every game that has finished must be on disk by now."""
        # A list may still show a game that has just finished, until one list has not.
        finished = self._finished | (self._finished_before & {game.id for game in games})
        self._finished, self._finished_before = set(), finished
        playing = [game for game in (*games, *self._inherited) if game.id not in finished]
        ids = {game.id for game in playing}
        self.ids |= ids  # if the write fails, either file may be the one that stays
        _write_unfinished(self._folder, playing)
        self._games, self.ids, self._retired = playing, ids, set()

    def note_finished(self, ids: Iterable[str]) -> None:
        """These games are in a game batch on disk, which may be sent after `write_retired`."""
        self._finished.update(ids := set(ids))
        if retired := (self.ids & ids) - self._retired:
            self._retired |= retired
            self._is_state_stale = True

    def write_retired(self) -> None:
        """Make durable which saved games have finished, if that has changed."""
        if self._is_state_stale:
            state = _State(SPOOL_FORMAT, self._run_id, sorted(self._retired), self.spool_id)
            write_stored(self._folder / "spool.json", state)
            self._is_state_stale = False

    def move_to(self, folder: Path) -> None:
        """Go on in a folder that has taken the spool's place.

        A backup's saved games have been played on since, so ours replace them. Another spool's are
        kept for the next worker.
        """
        self._folder = folder
        found = _open_state(folder, self._run_id, self.spool_id)
        if found.id not in ("", self.spool_id):
            known = {*found.retired, *self.ids}
            theirs = [game for game in _read_unfinished(folder) if game.id not in known]
            self._inherited += theirs
            self._games += theirs
            self.ids |= {game.id for game in theirs}
        _write_unfinished(folder, [game for game in self._games if game.id not in self._retired])
        self._is_state_stale = True


def _open_state(folder: Path, run_id: str, spool_id: str = "") -> _State:
    """`spool_id` is that of the spool which was here, if the folder is being begun again."""
    path = folder / "spool.json"
    if not is_there(path) and (spool_id or not holds_games(folder)):
        write_stored(path, _State(SPOOL_FORMAT, run_id, id=spool_id or secrets.token_hex(8)))
        sync_folder(folder.parent)
    if (state := read_stored(path, _State, SPOOL_FORMAT, "restore it")) is None:
        raise KifumillError(f"{path} is missing: restore it")
    if state.run != run_id:
        raise KifumillError(
            f"the spool {folder} belongs to another run ({state.run}, not {run_id}) and is left "
            "as it is: connect to that run, or choose another --spool"
        )
    return state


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
    for batch in split_game_batches(path.read_bytes() if is_there(path) else b""):
        try:
            yield from decode_game_batch(batch)
        except GameBatchError as error:
            copy = folder / f"damaged-{zlib.crc32(batch):08x}.bin"
            if not copy.exists():
                write_atomic(copy, batch)
                log.warning("%s: damage at offset %d (%s), kept in %s", path, offset, error, copy)
        offset += len(batch)
