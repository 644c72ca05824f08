"""Adding games to a run directly, with no collector between."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import islice

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import encode_game_batch, group_games
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Kind
from kifumill_core.store.ledger import WHOLE_SOURCE
from kifumill_core.store.log import ShardLog
from kifumill_core.store.reader import Totals


class GameWriter:
    """Safe beside a collector and other writers. For one thread at a time."""

    def __init__(self, run: RunFolder, storage: StorageSettings | None = None) -> None:
        self._log = ShardLog(run, storage or StorageSettings())

    def append(self, games: Sequence[Game]) -> None:
        """Check the games and store them durably. After an error, none of them is stored."""
        batches = [_checked_batch(group) for group in group_games(games)]
        with self._log.transaction():
            for batch in batches:
                self._log.add(Kind.GAMES, batch)

    def has_source(self, key: str) -> bool:
        """Whether `add_source` has ever reached the end of this source."""
        return self._stored_count(_source_id(key)) == WHOLE_SOURCE

    def add_source(self, key: str, games: Iterable[Game], *, checked: bool = False) -> Totals:
        """Store those of a source's games that are not yet in the run, and count them.

        A key must always stand for the same games in the same order. `checked` says that the
        caller has replayed them by the rules already.
        """
        source = _source_id(key)
        count = self._stored_count(source)
        if count == WHOLE_SOURCE:
            return Totals()
        added_games = added_positions = 0
        for group in group_games(islice(games, count, None)):
            batch = encode_game_batch(group) if checked else _checked_batch(group)
            with self._log.transaction():
                # Another importer of the same source may be ahead of us.
                new = group[max(0, self._log.ledger.mark(source) - count) :]
                count += len(group)
                if new:
                    batch = batch if len(new) == len(group) else encode_game_batch(new)
                    self._log.add(Kind.IMPORTED, batch, source, count)
            added_games += len(new)
            added_positions += sum(map(len, new))
        with self._log.transaction():
            self._log.add(Kind.IMPORTED, source=source, sequence=WHOLE_SOURCE)
        return Totals(added_games, added_positions)

    def _stored_count(self, source: bytes) -> int:
        with self._log.transaction():
            return self._log.ledger.mark(source)


def _source_id(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()[:16]


def _checked_batch(games: list[Game]) -> bytes:
    for game in games:
        check_game(game)
    return encode_game_batch(games)
