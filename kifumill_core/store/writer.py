"""Adding games to a run directly, with no collector between."""

from collections.abc import Sequence

from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import encode_game_batch, group_games
from kifumill_core.records.legality import check_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Kind
from kifumill_core.store.log import ShardLog


class GameWriter:
    """Safe beside a collector and other writers. For one thread at a time.

    It applies `storage.keep_gb` only while the run has never had a trainer.
    """

    def __init__(self, run: RunFolder, storage: StorageSettings | None = None) -> None:
        self._log = ShardLog(run, storage or StorageSettings(), defers_to_trainer=True)

    def append(self, games: Sequence[Game]) -> None:
        """Check the games and store them durably. After an error, none of them is stored."""
        for game in games:
            check_game(game)
        batches = [encode_game_batch(group) for group in group_games(games)]
        with self._log.transaction():
            for batch in batches:
                self._log.add(Kind.GAMES, batch)
