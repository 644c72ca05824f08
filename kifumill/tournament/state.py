"""What a tournament stores: DIR/tournament.json, and a mark in each of its saved games.

A game's result is the key `tournament` of its settings, so one write both saves and counts it, and
no kill can come between the two. The file's format number covers the marks as well.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.reader import read_games
from kifumill_core.system.versioned_json import read_stored, write_stored

STATE_FORMAT = 1
STATE_FILE = "tournament.json"


class Identity(msgspec.Struct, frozen=True):
    """Equal for two players only if the games of one may count for the other."""

    source: str
    """A model's or a run's full path, an engine's command, or a name such as `random`."""
    digests: tuple[str, ...] = ()
    """The SHA-256 of a model, or of an engine's program and of the files that it names."""
    orders: str = ""
    """A model's own settings, or an engine's limit and options."""


class Entrant(msgspec.Struct, frozen=True):
    """A player that has been in the tournament. Its name never changes."""

    name: str
    identity: Identity
    model: str | None = None
    """The file that its model was read from."""


class Result(msgspec.Struct, frozen=True):
    """A scored game between the entrants named `a` and `b`."""

    a: str
    b: str
    number: int
    """In their match, from 0. Games 2k and 2k + 1 are a pair."""
    score: float
    """For `a`."""
    foul: bool
    course: str
    """A digest of the start and the moves."""


class State(msgspec.Struct):
    """The whole file. Only the process that holds the folder's lock writes it."""

    format: int
    seed: int
    games: int
    """Between each two players."""
    rules: dict[str, Any]
    """By setting or option, what must be the same for all of its games."""
    entrants: list[Entrant] = []
    """In the order in which they entered."""
    moveless: list[Result] = []
    """Games that ended before any move, which a shard cannot hold."""
    unfinished_command: str = ""
    """A digest of the latest command's arguments, until all of its games are scored."""
    stages: list[int] = []
    """The pairs of games in a match at first, and after each time that `games` was raised."""


Results = dict[tuple[str, str], dict[int, Result]]
"""By the names of A and B, and then by the game's number."""


class _Marked(msgspec.Struct):
    tournament: Result | None = None


def read_state(folder: Path) -> State | None:
    """None if the folder has no tournament."""
    remedy = "restore it, or --save to another folder"
    return read_stored(folder / STATE_FILE, State, STATE_FORMAT, remedy)


def write_state(folder: Path, state: State) -> None:
    write_stored(folder / STATE_FILE, state)


def with_result(game: Game, result: Result) -> Game:
    """The game with its mark."""
    record = msgspec.json.decode(game.settings) | {"tournament": result}
    return replace(game, settings=msgspec.json.encode(record).decode())


def read_results(run: RunFolder, state: State) -> Results:
    """Every scored game, once."""
    marks = (msgspec.json.decode(game.settings, type=_Marked) for game in read_games(run))
    results: Results = {}
    for result in (*state.moveless, *filter(None, (mark.tournament for mark in marks))):
        results.setdefault((result.a, result.b), {}).setdefault(result.number, result)
    return results
