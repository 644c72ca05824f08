"""Which game a free slot plays next. All search threads share one `GameStarter`."""

import hashlib
import random
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from generator.selfplay.opponents import Opponents
from generator.selfplay.provenance import carry_on, settings_text
from generator.selfplay.resignation import Resignation
from generator.selfplay.roots import ListedRoots, RootSupply, UsualRoots
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.engine_side import EngineSide, engine_side, with_engine_side
from kifumill_core.records.game import Game, Opening, unsearched_game
from kifumill_core.records.root_marks import root_mark
from kifumill_core.shogi.results import Colour

_USUAL_PLIES = 100
_WEIGHT_OF_GUESS = 8
"""The guess at a game's length counts as this many games beside those that have finished."""


class GameStart(NamedTuple):
    """A game to play on from its last move."""

    game: Game
    resign_below: float
    """The mover's chance to win below which it resigns."""
    opening_plies: int
    """Until the game is this long, moves are drawn from the bare policy."""
    last_ply: int
    """The length at which it is drawn."""
    engine: EngineSide | None = None
    proof_origin: int | None = None
    """The ply at which we found the mate that we are playing out against its engine."""

    @property
    def waits_for_engine(self) -> bool:
        """Whether the next move is an engine's."""
        return self.engine is not None and self.engine.is_to_move(self.game)


class GameStarter:
    """Saved games come first. The id, opening and seed of new game k follow from `seed` and k.

    A game that uses up its root follows from `seed` and that root instead. Starting ends at `games`
    games, or when those in play should bring the trainable positions to `positions`.

    Nobody resigns against one of the `opponents`, and the tuner leaves those games out: how often a
    lost position is saved depends on who has the other side.
    """

    def __init__(
        self,
        search: SearchSettings,
        selfplay: SelfPlaySettings,
        name: str,
        seed: int,
        openings: Sequence[Opening] | RootSupply = (),
        resumed: Sequence[Game] = (),
        games: int | None = None,
        resignation: Resignation | None = None,
        positions: int | None = None,
        opponents: Opponents | None = None,
    ) -> None:
        self._opponents = opponents
        self._search, self._selfplay, self._name, self._seed = search, selfplay, name, seed
        self._games, self._positions = games, positions
        self._roots = _supply(openings, selfplay)
        self._resumed = deque(resumed)
        self.longest_game = max([selfplay.longest_game, *map(len, resumed)])
        self.resignation = resignation or Resignation(selfplay.false_resignations)
        self.resignation.resume(selfplay.false_resignations, resumed)
        self._lock = threading.Lock()
        self._started = self._new = self.finished = 0
        self.trainable = 0
        """Positions that can be trained on, in the finished games."""

    def next_start(self) -> GameStart | None:
        """None once enough games have been started, or if there is no root to start from."""
        with self._lock:
            if self._has_started_enough():
                return None
            if (saved := self._next_saved()) is not None:  # a game with no move is falsy
                game, threshold, random_plies = carry_on(saved, self._search, self._selfplay)
            else:
                threshold, random_plies = self.resignation.threshold, self._selfplay.random_plies
                if (new := self._new_game(threshold)) is None:
                    return None
                game = new
                if self._is_for_tuner(game):
                    self.resignation.expect(game)
            self._started += 1
        given, resign_below = _given_plies(game), 0.0 if game.played_out else threshold
        opening_plies = _opening_plies(game, given, random_plies)
        last_ply = self._selfplay.last_ply(given)
        return GameStart(game, resign_below, opening_plies, last_ply, engine_side(game))

    def note_finished(self, game: Game) -> None:
        """Count a game, and let the resignation tuner learn from it."""
        with self._lock:
            self.finished += 1
            self.trainable += game.trainable_positions
            if self._opponents and engine_side(game):
                self._opponents.release(game.id, finished=True)
            if self._is_for_tuner(game):
                self.resignation.learn(game)

    def note_lost(self, game: Game) -> None:
        """A game's engine has failed. Another game will start in its place."""
        assert self._opponents
        with self._lock:
            self._opponents.release(game.id, finished=False)
            self._started -= 1
            self._spare_root(game)

    def waiting(self) -> list[Game]:
        """Saved games that no slot has taken yet."""
        with self._lock:
            return list(self._resumed)

    def _is_for_tuner(self, game: Game) -> bool:
        is_wanted = game.played_out and self._selfplay.false_resignations > 0
        return is_wanted and not engine_side(game)

    def _next_saved(self) -> Game | None:
        while self._resumed:
            game = self._resumed.popleft()
            if (side := engine_side(game)) is None:
                return game
            if self._opponents and self._opponents.readmit(game.id, side.name):
                return game
            self._spare_root(game)
        return None

    def _spare_root(self, game: Game) -> None:
        """A root that is to be used once gets a self-play game in place of the discarded one."""
        if root_mark(game):
            moves = game.move_codes[: _given_plies(game)].tolist()
            anew = replace(
                unsearched_game(game.id, game.start_sfen, moves),
                worker=game.worker,
                seed=game.seed,
                settings=game.settings,
                played_out=True,
            )
            self._resumed.appendleft(with_engine_side(anew, None))

    def _has_started_enough(self) -> bool:
        """Games are never cut off at the goal, which would keep the short ones and lose the long.

        If the estimate is too high, the last slot in play goes on until the goal is really met.
        """
        if self._started == self._games or self._positions is None:
            return self._started == self._games
        guess = min(_USUAL_PLIES, self._selfplay.max_plies) * self._search.full_search_share
        each = (self.trainable + _WEIGHT_OF_GUESS * guess) / (self.finished + _WEIGHT_OF_GUESS)
        return self.trainable + (self._started - self.finished) * each >= self._positions

    def _new_game(self, threshold: float) -> Game | None:
        digest, draws = self._draws(self._new)
        if (root := self._roots.take(draws.random())) is None:
            return None
        self._new += 1
        if root.mark:
            digest, draws = self._draws(f"{root.mark.book} {root.mark.number}")
        game = replace(
            unsearched_game(digest[:16].hex(), root.opening.sfen, root.opening.moves),
            worker=self._name,
            seed=int.from_bytes(digest[16:24], "little"),
            settings=settings_text(self._search, self._selfplay, threshold, root.mark),
            played_out=draws.random() < self._selfplay.played_out_share or threshold == 0,
        )
        if side := self._draw_opponent(game, draws):
            settings = settings_text(self._search, self._selfplay, 0.0, root.mark)
            return with_engine_side(replace(game, settings=settings, played_out=True), side)
        return game

    def _draw_opponent(self, game: Game, draws: random.Random) -> EngineSide | None:
        """The engine takes over its side after the opening's random moves, which it would lack."""
        selfplay, share = self._selfplay, self._selfplay.opponent_share
        if not (self._opponents and selfplay.opponent and draws.random() < share):
            return None
        if (name := self._opponents.admit(game.id, draws.random(), crowd=share == 1)) is None:
            return None
        drawn: Colour = "black" if draws.random() < 0.5 else "white"
        colour = drawn if selfplay.opponent_side == "random" else selfplay.opponent_side
        return EngineSide(name, colour, _opening_plies(game, len(game), selfplay.random_plies))

    def _draws(self, key: int | str) -> tuple[bytes, random.Random]:
        digest = hashlib.sha256(f"{self._seed} {key}".encode()).digest()
        return digest, random.Random(digest)


def _supply(openings: Sequence[Opening] | RootSupply, selfplay: SelfPlaySettings) -> RootSupply:
    if isinstance(openings, RootSupply):
        return openings
    if openings:
        return ListedRoots(openings, selfplay.longest_game)
    return UsualRoots(selfplay.uniform_plies, selfplay.max_plies)


def _given_plies(game: Game) -> int:
    """The moves that came with the root. An engine's moves have no model either."""
    side = engine_side(game)
    return int((game.models[: side.from_ply if side else None] < 0).sum())


def _opening_plies(game: Game, given: int, random_plies: int) -> int:
    """The draw is the game's own, so that a game resumed within its opening keeps it."""
    return given + game.seed % (random_plies + 1)
