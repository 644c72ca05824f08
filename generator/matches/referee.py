"""Referees many games at once between two sides.

Each player thinks on a thread of its own and takes its side's waiting games from a `Desk`. A game
belongs to the player that took it until that player replies, and otherwise to the referee.
"""

import hashlib
import math
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from kifumill_core.records.game import Game, Opening, unsearched_game
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.results import Colour, Ending

_POLL_SECONDS = 0.1
_OPPONENT: dict[Colour, Colour] = {"black": "white", "white": "black"}


class NoMove(Enum):
    RESIGNS = auto()
    FOULS = auto()
    """An illegal move or a false declaration, which loses."""
    FAILS = auto()
    """The player crashed or hung, which says nothing of its strength."""


@dataclass(eq=False)
class Bout:
    """A game in play. Games 2k and 2k + 1 are a pair."""

    number: int
    seed: int
    a_plays: Colour
    position: Position
    values: list[float]

    def game(self) -> Game:
        position, id = self.position, f"{self.seed:016x}{self.number:016x}"
        return replace(
            unsearched_game(id, position.start_sfen, position.move_codes), seed=self.seed
        )


class Reply(NamedTuple):
    bout: Bout
    move: int | NoMove
    value: float = math.nan
    """The mover's chance to win, if it has an opinion."""


class Played(NamedTuple):
    number: int
    a_plays: Colour
    game: Game
    """It has no result if it is discarded."""
    foul: bool = False

    @property
    def score(self) -> float:
        """For side A."""
        return 0.5 if self.game.winner is None else float(self.game.winner == self.a_plays)


@dataclass
class Desk:
    """Where one side's games wait for a move."""

    replies: "queue.SimpleQueue[Reply | Exception]"
    closed: threading.Event
    waiting: "queue.SimpleQueue[Bout]" = field(default_factory=queue.SimpleQueue)

    def take(self, wait: bool = True) -> Bout | None:
        """None once the match is over, or without `wait` if no game is waiting."""
        while not self.closed.is_set():
            try:
                return self.waiting.get(wait, _POLL_SECONDS)
            except queue.Empty:
                if not wait:
                    break
        return None


class Player(Protocol):
    def play(self, desk: Desk) -> None:
        """Reply to the desk's games until it closes."""


def referee(
    sides: Sequence[Sequence[Player]],
    openings: Sequence[Opening],
    *,
    games: int,
    at_once: int,
    max_plies: int,
    seed: int,
    go_on: Callable[[], bool] = lambda: True,
) -> Generator[Played, None, None]:
    """Yield games as they end. Pair k starts from opening k, and side A is Black in its first game.

    `sides` holds A's players and B's. Play waits while `go_on` blocks, and ends if it gives False.
    """
    replies: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
    closed = threading.Event()
    desks = [Desk(replies, closed) for _ in sides]
    threads = [
        threading.Thread(target=_serve, args=(player, desk), name="player", daemon=True)
        for players, desk in zip(sides, desks, strict=True)
        for player in players
    ]
    for thread in threads:
        thread.start()
    try:
        started = ended = 0
        while ended < games and go_on():
            if started < min(games, ended + at_once):
                bout = _new_bout(started, openings[started // 2], max_plies, seed)
                started, played = started + 1, _by_the_rules(bout)
            elif reply := _next_reply(replies):
                bout, played = reply.bout, _apply(reply)
            else:
                continue
            if played is None:
                desks[bout.position.turn != bout.a_plays].waiting.put(bout)
            else:
                ended += 1
                yield played
    finally:
        closed.set()
        for thread in threads:
            thread.join()


def _serve(player: Player, desk: Desk) -> None:
    try:
        player.play(desk)
    except Exception as error:  # the referee raises it
        desk.replies.put(error)


def _next_reply(replies: "queue.SimpleQueue[Reply | Exception]") -> Reply | None:
    try:
        reply = replies.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        return None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _new_bout(number: int, opening: Opening, max_plies: int, seed: int) -> Bout:
    position = Position(opening.sfen, max_plies)
    for code in opening.moves:
        position.push_code(code)
    own_seed = int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8])
    colour: Colour = "white" if number % 2 else "black"
    return Bout(number, own_seed, colour, position, [math.nan] * len(opening.moves))


def _apply(reply: Reply) -> Played | None:
    bout, move, value = reply
    opponent = _OPPONENT[bout.position.turn]
    if move is NoMove.FAILS:
        return Played(bout.number, bout.a_plays, bout.game())
    if move is NoMove.RESIGNS:
        return _finished(bout, opponent, "resign")
    if move is NoMove.FOULS or move not in bout.position.legal_codes():
        return _finished(bout, opponent, "unknown")._replace(foul=True)
    bout.position.push_code(move)
    bout.values.append(value)
    return _by_the_rules(bout)


def _by_the_rules(bout: Bout) -> Played | None:
    """We declare for whoever may, since some engines never do."""
    position, outcome = bout.position, bout.position.outcome()
    if position.can_declare() and (outcome is None or outcome.ending == "move_limit"):
        return _finished(bout, position.turn, "declaration")
    return _finished(bout, *outcome) if outcome else None


def _finished(bout: Bout, winner: Colour | None, ending: Ending) -> Played:
    values = np.array(bout.values, np.float32)
    game = replace(bout.game(), winner=winner, ending=ending, has_result=True, search_values=values)
    return Played(bout.number, bout.a_plays, game)
