"""Which game a free slot plays next. All search threads share one `GameStarter`."""

import hashlib
import random
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from generator.selfplay.provenance import carry_on, settings_text
from generator.selfplay.resignation import Resignation
from generator.selfplay.roots import ListedRoots, RootSupply
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game, Opening, unsearched_game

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


class GameStarter:
    """Saved games come first. The id, opening and seed of new game k follow from `seed` and k.

    A game that uses up its root follows from `seed` and that root instead. Starting ends at `games`
    games, or when those in play should bring the trainable positions to `positions`.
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
    ) -> None:
        self._search, self._selfplay, self._name, self._seed = search, selfplay, name, seed
        self._games, self._positions = games, positions
        if not isinstance(openings, RootSupply):
            openings = ListedRoots(openings, selfplay.longest_game)
        self._roots = openings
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
            if self._resumed:
                game, threshold, random_plies = carry_on(
                    self._resumed.popleft(), self._search, self._selfplay
                )
            else:
                threshold, random_plies = self.resignation.threshold, self._selfplay.random_plies
                if (new := self._new_game(threshold)) is None:
                    return None
                game = new
                if game.played_out and self._selfplay.false_resignations:
                    self.resignation.expect(game)
            self._started += 1
        given = int((game.models < 0).sum())
        # The draw is the game's own, so that a game resumed within its opening keeps it.
        opening_plies = given + game.seed % (random_plies + 1)
        resign_below = 0.0 if game.played_out else threshold
        return GameStart(game, resign_below, opening_plies, self._selfplay.last_ply(given))

    def note_finished(self, game: Game) -> None:
        """Count a game, and let the resignation tuner learn from it."""
        with self._lock:
            self.finished += 1
            self.trainable += game.trainable_positions
            if game.played_out and self._selfplay.false_resignations:
                self.resignation.learn(game)

    def waiting(self) -> list[Game]:
        """Saved games that no slot has taken yet."""
        with self._lock:
            return list(self._resumed)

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
        return replace(
            unsearched_game(digest[:16].hex(), root.opening.sfen, root.opening.moves),
            worker=self._name,
            seed=int.from_bytes(digest[16:24], "little"),
            settings=settings_text(self._search, self._selfplay, threshold, root.mark),
            played_out=draws.random() < self._selfplay.played_out_share or threshold == 0,
        )

    def _draws(self, key: int | str) -> tuple[bytes, random.Random]:
        digest = hashlib.sha256(f"{self._seed} {key}".encode()).digest()
        return digest, random.Random(digest)
