"""kifumill: a self-play data generator and trainer for shogi.

The names here load on first use, so that the command line starts fast, and they load
`kifumill_core` alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kifumill_core.records.game import Game
    from kifumill_core.replay.minibatches import Minibatch, batches
    from kifumill_core.shogi.position import Outcome, Position
    from kifumill_core.store.reader import read_games
    from kifumill_core.system.errors import KifumillError

__version__ = "0.1.0"
__all__ = ["Game", "KifumillError", "Minibatch", "Outcome", "Position", "batches", "read_games"]

_HOMES = {
    "Game": "records.game",
    "KifumillError": "system.errors",
    "Minibatch": "replay.minibatches",
    "Outcome": "shogi.position",
    "Position": "shogi.position",
    "batches": "replay.minibatches",
    "read_games": "store.reader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kifumill' has no attribute {name!r}")
    return getattr(import_module(f"kifumill_core.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
