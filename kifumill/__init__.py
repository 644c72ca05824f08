"""kifumill: a self-play data generator and trainer for shogi.

The names here load on first use, so that the command line starts fast, and they load
neither `generator` nor `trainer`, whose names a user's own files may have.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kifumill.api.engine import Answer, Engine
    from kifumill.api.generating import generate
    from kifumill.report.charts import elo_chart
    from kifumill_core.records.game import Game
    from kifumill_core.replay.minibatches import Minibatch, batches
    from kifumill_core.shogi.position import Outcome, Position
    from kifumill_core.store.reader import read_games
    from kifumill_core.system.errors import KifumillError

__version__ = "0.2.0"
__all__ = [
    "Answer",
    "Engine",
    "Game",
    "KifumillError",
    "Minibatch",
    "Outcome",
    "Position",
    "batches",
    "elo_chart",
    "generate",
    "read_games",
]

_HOMES = {
    "Answer": "kifumill.api.engine",
    "Engine": "kifumill.api.engine",
    "Game": "kifumill_core.records.game",
    "KifumillError": "kifumill_core.system.errors",
    "Minibatch": "kifumill_core.replay.minibatches",
    "Outcome": "kifumill_core.shogi.position",
    "Position": "kifumill_core.shogi.position",
    "batches": "kifumill_core.replay.minibatches",
    "elo_chart": "kifumill.report.charts",
    "generate": "kifumill.api.generating",
    "read_games": "kifumill_core.store.reader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kifumill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
