"""What self-play asks of the engines that it plays against."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kifumill_core.records.game import Game


class OpponentTotals(NamedTuple):
    """Games against engines so far."""

    finished: int = 0
    discarded: int = 0
    missed: int = 0
    """Games that were self-play instead, since no engine had room or none was working."""
    fault: str = ""
    """Why an engine gets no games, if one does not."""
    moves: int = 0
    """The engines' turns, in unfinished games too."""


class Opponents(Protocol):
    """Any thread may call these, and none of them waits for an engine."""

    def admit(self, game_id: str, chance: float, crowd: bool) -> str | None:
        """The name of the engine that takes a new game, or None if none can.

        `chance`, from 0 up to 1, is the game's own draw. With `crowd`, a full engine takes it too.
        """

    def readmit(self, game_id: str, name: str) -> bool:
        """Whether a saved game's engine is there to play on. If not, it counts as discarded."""

    def ask(self, game: Game, last_ply: int, reply: Callable[[Game | None], None]) -> None:
        """Have the engine take its turn in an admitted game, which is drawn at `last_ply`.

        `reply` is called on another thread, with the game after that turn, which may have ended
        it, or with None if the engine failed.
        """

    def release(self, game_id: str, finished: bool) -> None:
        """An admitted game is over, or has been thrown away."""

    def release_all(self) -> None:
        """Play has stopped. Its games are admitted again if they go on."""

    def totals(self) -> OpponentTotals:
        """Over every spell of play."""
