"""The engines that self-play's games are played against. Each process has a thread of its own.

Search threads only ever put a game in a queue, so they never wait for an engine. The lock guards
the seats and every count.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from queue import Empty, PriorityQueue

import numpy as np

from generator.matches.usi_client import MOST_FAILURES_IN_A_ROW, EngineRunner, EngineSpec
from generator.selfplay.opponents import OpponentTotals
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.shogi.handicap import white_may_declare
from kifumill_core.shogi.position import Outcome, Position
from kifumill_core.system.errors import KifumillError, brief

REST_SECONDS = 60.0
"""For how long an engine that keeps failing gets no new game."""
_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass(order=True)
class _Request:
    seat: "_Seat"
    game: Game = field(compare=False)
    last_ply: int = field(compare=False)
    reply: Callable[[Game | None], None] = field(compare=False)


@dataclass
class _Engine:
    name: str
    spec: EngineSpec
    requests: PriorityQueue[_Request] = field(default_factory=PriorityQueue)
    games: int = 0
    """How many games against it are in play."""
    failed_moves: int = 0
    """Moves that have failed since the last that did not."""
    lost_games: int = 0
    """Games that were discarded since the last that was finished."""
    fault: str = ""
    rests_until: float = 0.0


@dataclass(order=True)
class _Seat:
    """One game's place. The oldest is served first, so that a slow engine still finishes games."""

    number: int
    engine: _Engine = field(compare=False)
    position: Position | None = field(default=None, compare=False)


class OpponentPool:
    """Self-play's `Opponents`. It starts the `engines`, by name, without waiting for them.

    `refusal` says why an engine that was asked for is not among them. Close the pool after play.
    """

    def __init__(
        self, engines: Mapping[str, EngineSpec], worker: WorkerSettings, refusal: str = ""
    ) -> None:
        self._engines = {name: _Engine(name, spec) for name, spec in engines.items()}
        self._refusal, self._move_seconds = refusal, worker.opponent_move_seconds
        self._room = worker.opponent_games * worker.opponent_processes
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._seats: dict[str, _Seat] = {}
        self._numbers = itertools.count()
        self._finished = self._lost = self._missed = self._moves = 0
        self._threads = [
            threading.Thread(target=self._serve, args=(engine,), name="opponent", daemon=True)
            for engine in self._engines.values()
            for _ in range(worker.opponent_processes)
        ]
        self._starting = len(self._threads)
        for thread in self._threads:
            thread.start()

    def require_started(self, stop: threading.Event) -> None:
        """Wait until every process is ready, or `stop`. Raises KifumillError if one fails."""
        while self._starting and not stop.wait(_POLL_SECONDS / 10):
            pass
        if fault := self.totals().fault:
            raise KifumillError(fault)

    def admit(self, game_id: str, chance: float, crowd: bool) -> str | None:
        with self._lock:
            able = [each for each in self._engines.values() if time.monotonic() >= each.rests_until]
            if not (free := [each for each in able if crowd or each.games < self._room]):
                self._missed += 1
                return None
            return self._seat(game_id, free[int(chance * len(free))]).engine.name

    def readmit(self, game_id: str, name: str) -> bool:
        with self._lock:
            if name in self._engines:
                self._seat(game_id, self._engines[name])
                return True
            self._lost += 1
        log.warning("a saved game against %s is discarded: that is no longer an opponent", name)
        return False

    def _seat(self, game_id: str, engine: _Engine) -> _Seat:
        engine.games += 1
        self._seats[game_id] = _Seat(next(self._numbers), engine)
        return self._seats[game_id]

    def ask(self, game: Game, last_ply: int, reply: Callable[[Game | None], None]) -> None:
        seat = self._seats[game.id]
        seat.engine.requests.put(_Request(seat, game, last_ply, reply))

    def release(self, game_id: str, finished: bool) -> None:
        with self._lock:
            engine = self._seats.pop(game_id).engine
            engine.games -= 1
            if finished:
                self._finished, engine.lost_games = self._finished + 1, 0

    def release_all(self) -> None:
        with self._lock:
            self._seats = {}
            for engine in self._engines.values():
                engine.games = 0

    def totals(self) -> OpponentTotals:
        with self._lock:
            faults = [self._refusal, *(engine.fault for engine in self._engines.values())]
            fault = next(filter(None, faults), "")
            return OpponentTotals(self._finished, self._lost, self._missed, fault, self._moves)

    def close(self) -> None:
        """End the engines' processes, even in the middle of a move."""
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _serve(self, engine: _Engine) -> None:
        with closing(EngineRunner(engine.spec, self._move_seconds, self._closed)) as runner:
            self._start(engine, runner)
            while not self._closed.is_set():
                try:
                    request = engine.requests.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                if self._seats.get(request.game.id) is request.seat:  # if not, its play has stopped
                    request.reply(self._answer(engine, runner, request))

    def _start(self, engine: _Engine, runner: EngineRunner) -> None:
        try:
            runner.start()
        except KifumillError as error:
            with self._lock:
                self._give_rest(engine, f"the opponent did not start: {error}")
        with self._lock:
            self._starting -= 1

    def _answer(self, engine: _Engine, runner: EngineRunner, request: _Request) -> Game | None:
        position = _caught_up(request)
        if outcome := position.outcome(declare=True):  # for the engine too, as some never declare
            return _ended(request.game, outcome)
        try:
            game = _after_its_turn(request.game, position, runner)
        except KifumillError as error:
            self._note_failure(engine, f"the opponent {brief(engine.name)} {error}")
            return None
        with self._lock:
            self._moves, engine.failed_moves = self._moves + 1, 0
            if not self._is_hopeless(engine):
                engine.fault, engine.rests_until = "", 0.0
        return game

    def _note_failure(self, engine: _Engine, reason: str) -> None:
        if self._closed.is_set():
            return
        log.warning("a game is discarded: %s", reason)
        with self._lock:
            self._lost += 1
            engine.failed_moves, engine.lost_games = engine.failed_moves + 1, engine.lost_games + 1
            if engine.fault or self._is_hopeless(engine):
                self._give_rest(engine, f"{reason}, and keeps failing: try it in `kifumill arena`")

    def _is_hopeless(self, engine: _Engine) -> bool:
        """It gives no move, or none of its games gets to the end."""
        return max(engine.failed_moves, engine.lost_games - self._room) >= MOST_FAILURES_IN_A_ROW

    def _give_rest(self, engine: _Engine, fault: str) -> None:
        if not self._closed.is_set():
            engine.fault, engine.rests_until = fault, time.monotonic() + REST_SECONDS


def _caught_up(request: _Request) -> Position:
    """The seat's position, with the moves since the engine's last turn."""
    seat, game = request.seat, request.game
    if seat.position is None:  # a saved game may be past a limit that has since been lowered
        seat.position = Position(game.start_sfen, max(request.last_ply, len(game)))
    for code in game.move_codes[len(seat.position.move_codes) :].tolist():
        seat.position.push_code(code)
    return seat.position


def _after_its_turn(game: Game, position: Position, runner: EngineRunner) -> Game:
    """Raises KifumillError over a foul too: a win by one would teach the network nothing true."""
    answer = runner.ask(position)
    if answer.word == "resign":
        return _ended(game, Outcome("white" if position.turn == "black" else "black", "resign"))
    if answer.word == "win" and white_may_declare(position.setup(), position.in_check()):
        return _ended(game, Outcome("white", "declaration"))
    if answer.code is None or answer.code not in position.legal_codes():
        raise KifumillError(f"answered {brief(answer.word)!r}, illegal in {position.sfen()}")
    position.push_code(answer.code)
    game = replace(
        game,
        move_codes=np.append(game.move_codes, np.uint16(answer.code)),
        search_values=np.append(game.search_values, np.float32(answer.value)),
        full_search=np.append(game.full_search, False),
        models=np.append(game.models, np.int32(NO_MODEL)),
        policy_offsets=np.append(game.policy_offsets, game.policy_offsets[-1]),
    )
    outcome = position.outcome(declare=True)
    return _ended(game, outcome) if outcome else game


def _ended(game: Game, outcome: Outcome) -> Game:
    return replace(game, winner=outcome.winner, ending=outcome.ending, has_result=True)
