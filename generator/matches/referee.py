"""Referees many games at once between two sides.

Each player thinks on a thread of its own and takes its side's waiting games from a `MoveQueue`. A
game belongs to the player that took it until that player replies, and otherwise to the referee.
"""

import hashlib
import math
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.text.kifu_import import visit_targets
from kifumill_core.records.game import POLICY_TOTAL, Game, Opening, unsearched_game
from kifumill_core.shogi.handicap import white_may_declare
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.results import Colour, Ending

_POLL_SECONDS = 0.1
_NO_CODES, _NO_POLICY = np.zeros(0, np.uint16), np.zeros(0, np.float32)
_OPPONENT: dict[Colour, Colour] = {"black": "white", "white": "black"}


class NoMove(Enum):
    """What a player may reply in place of a move."""

    RESIGNS = auto()
    DECLARES = auto()
    """It claims a win that the referee has not given it: a foul, unless a handicap allows it."""
    FOULS = auto()
    """An illegal move, which loses."""
    FAILS = auto()
    """The player crashed or hung, which says nothing of its strength."""


@dataclass(eq=False)
class MatchGame:
    """A game in play. Games 2k and 2k + 1 are a pair."""

    number: int
    slot: int
    """Below the referee's `at_once`. No other game has it while this one lasts."""
    seed: int
    a_plays: Colour
    position: Position
    moves: list["Reply"] = field(default_factory=list)
    """One for each move after the opening."""

    def record(self) -> Game:
        """The moves so far, with no result."""
        position, id = self.position, f"{self.seed:016x}{self.number:016x}"
        return replace(
            unsearched_game(id, position.start_sfen, position.move_codes), seed=self.seed
        )


class Reply(NamedTuple):
    """A player's answer. A move is an Apery code in real coordinates."""

    game: MatchGame
    move: int | NoMove
    value: float = math.nan
    """The mover's chance to win, if it has an opinion."""
    codes: NDArray[np.uint16] = _NO_CODES
    policy: NDArray[np.float32] = _NO_POLICY
    """In step with `codes`, summing to 1. A move that has one can be trained on."""


class Played(NamedTuple):
    """A game that has ended."""

    number: int
    a_plays: Colour
    game: Game
    """It has no result if it is discarded."""
    foul: bool = False
    opening_plies: int = 0

    @property
    def score(self) -> float:
        """For side A."""
        return 0.5 if self.game.winner is None else float(self.game.winner == self.a_plays)


@dataclass
class MoveQueue:
    """Where one side's games wait for a move."""

    replies: SimpleQueue[Reply | Exception]
    closed: threading.Event
    waiting: SimpleQueue[MatchGame] = field(default_factory=SimpleQueue)

    def take(self, wait: bool = True) -> MatchGame | None:
        """None once the match is over, or without `wait` if no game is waiting."""
        while not self.closed.is_set():
            try:
                return self.waiting.get(wait, _POLL_SECONDS)
            except Empty:
                if not wait:
                    break
        return None


class Player(Protocol):
    """What moves for a side. The referee gives each one a thread."""

    def play(self, queue: MoveQueue) -> None:
        """Reply to the queue's games until it closes."""


def referee(
    sides: Sequence[Sequence[Player]],
    openings: Sequence[Opening],
    *,
    games: int,
    at_once: int,
    max_plies: int,
    seed: int,
    go_on: Callable[[], bool] = lambda: True,
    only: Sequence[int] | None = None,
) -> Generator[Played, None, None]:
    """Yield games as they end. Pair k starts from opening k, and side A is Black in its first game.

    `sides` holds A's players and B's. Play waits while `go_on` blocks, and ends if it gives False.
    `only` has the numbers of the games to play, if some of the match is played at another time.
    """
    numbers = range(games) if only is None else only
    replies: SimpleQueue[Reply | Exception] = SimpleQueue()
    closed = threading.Event()
    queues = [MoveQueue(replies, closed) for _ in sides]
    threads = [
        threading.Thread(target=_serve, args=(player, queue), name="player", daemon=True)
        for players, queue in zip(sides, queues, strict=True)
        for player in players
    ]
    for thread in threads:
        thread.start()
    try:
        started = ended = 0
        free_slots = list(reversed(range(at_once)))
        while ended < len(numbers) and go_on():
            if started < len(numbers) and free_slots:
                number = numbers[started]
                game = _new_game(number, free_slots.pop(), openings[number // 2], max_plies, seed)
                started, played = started + 1, _by_the_rules(game)
            elif reply := _next_reply(replies):
                game, played = reply.game, _apply(reply)
            else:
                continue
            if played is None:
                queues[game.position.turn != game.a_plays].waiting.put(game)
            else:
                ended += 1
                free_slots.append(game.slot)
                yield played
    finally:
        closed.set()
        for thread in threads:
            thread.join()


def _serve(player: Player, queue: MoveQueue) -> None:
    try:
        player.play(queue)
    except Exception as error:  # the referee raises it
        queue.replies.put(error)


def _next_reply(replies: SimpleQueue[Reply | Exception]) -> Reply | None:
    try:
        reply = replies.get(timeout=_POLL_SECONDS)
    except Empty:
        return None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _new_game(number: int, slot: int, opening: Opening, max_plies: int, seed: int) -> MatchGame:
    position = Position(opening.sfen, max_plies)
    for code in opening.moves:
        position.push_code(code)
    own_seed = int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8])
    colour: Colour = "white" if number % 2 else "black"
    return MatchGame(number, slot, own_seed, colour, position)


def _apply(reply: Reply) -> Played | None:
    game, move = reply.game, reply.move
    opponent = _OPPONENT[game.position.turn]
    if move is NoMove.FAILS:
        return Played(game.number, game.a_plays, game.record())
    if move is NoMove.RESIGNS:
        return _finished(game, opponent, "resign")
    if move is NoMove.DECLARES and white_may_declare(
        game.position.setup(), game.position.in_check()
    ):
        return _finished(game, "white", "declaration")
    if isinstance(move, NoMove) or move not in game.position.legal_codes():
        return _finished(game, opponent, "unknown")._replace(foul=True)
    game.position.push_code(move)
    game.moves.append(reply)
    return _by_the_rules(game)


def _by_the_rules(game: MatchGame) -> Played | None:
    """We declare for whoever may, since some engines never do."""
    outcome = game.position.outcome(declare=True)
    return _finished(game, *outcome) if outcome else None


def _finished(game: MatchGame, winner: Colour | None, ending: Ending) -> Played:
    opening_plies = len(game.position.move_codes) - len(game.moves)
    opening = [Reply(game, code) for code in game.position.move_codes[:opening_plies]]
    moves = opening + game.moves
    targets = visit_targets(
        np.array([move.value for move in moves], np.float32),
        np.array([len(move.codes) for move in moves], np.int64),
        np.concatenate([_NO_CODES, *(move.codes for move in moves)]),
        (POLICY_TOTAL * np.concatenate([_NO_POLICY, *(move.policy for move in moves)])).astype(int),
    )
    record = replace(
        game.record(), winner=winner, ending=ending, has_result=True, **targets._asdict()
    )
    return Played(game.number, game.a_plays, record, opening_plies=opening_plies)
