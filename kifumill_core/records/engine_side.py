"""Which side of a game another program's engine had.

It is the key `engine` of the game's settings, so it stays with the game wherever that goes.
"""

from contextlib import suppress
from dataclasses import replace

import msgspec

from kifumill_core.records.game import Game
from kifumill_core.shogi.results import Colour


class EngineSide(msgspec.Struct, frozen=True):
    """The engine `name` made the moves of `colour`, from ply `from_ply` (counted from 0) on."""

    name: str
    colour: Colour
    from_ply: int = 0

    def is_to_move(self, game: Game) -> bool:
        """Whether the game's next move is the engine's."""
        white_moves = (len(game) + (game.start_sfen.split()[1] == "w")) % 2 == 1
        return len(game) >= self.from_ply and white_moves == (self.colour == "white")


class _Marked(msgspec.Struct):
    engine: EngineSide


def engine_side(game: Game) -> EngineSide | None:
    """None unless exactly one side was an engine's."""
    if '"engine"' in game.settings:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(game.settings, type=_Marked).engine
    return None


def with_engine_side(game: Game, side: EngineSide | None) -> Game:
    """The game with that mark, or with none."""
    record = msgspec.json.decode(game.settings) | {"engine": side}
    if side is None:
        del record["engine"]
    return replace(game, settings=msgspec.json.encode(record).decode())
