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
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import Game, Opening, unsearched_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.system.errors import KifumillError


class GameStart(NamedTuple):
    game: Game
    resign_below: float
    opening_plies: int


def check_openings(openings: Sequence[Opening], max_plies: int) -> None:
    longest = max((len(opening.moves) for opening in openings), default=0)
    if longest >= max_plies:
        raise KifumillError(
            f"an opening has {longest} moves, which leaves none to play: "
            f"raise selfplay.max_plies from {max_plies}"
        )


class GameStarter:
    """Saved games come first. The id, opening and seed of new game k follow from `seed` and k."""

    def __init__(
        self,
        search: SearchSettings,
        selfplay: SelfPlaySettings,
        name: str,
        seed: int,
        openings: Sequence[Opening] = (),
        resumed: Sequence[Game] = (),
        games: int | None = None,
        resignation: Resignation | None = None,
    ) -> None:
        check_openings(openings, selfplay.max_plies)
        self._selfplay, self._name, self._seed, self._games = selfplay, name, seed, games
        self._search = search
        self._openings = openings or [Opening(START_SFEN, ())]
        self._resumed = deque(resumed)
        self.longest_game = max(map(len, resumed), default=0)
        self.resignation = resignation or Resignation(selfplay.false_resignations)
        self.resignation.resume(selfplay.false_resignations, resumed)
        self._lock = threading.Lock()
        self._started = self._new = self.finished = 0

    def next_start(self) -> GameStart | None:
        """None once the games asked for have all been started."""
        with self._lock:
            if self._started == self._games:
                return None
            self._started += 1
            if self._resumed:
                game, threshold, random_plies = carry_on(
                    self._resumed.popleft(), self._search, self._selfplay
                )
            else:
                threshold, random_plies = self.resignation.threshold, self._selfplay.random_plies
                game = self._new_game(threshold)
                if game.played_out and self._selfplay.false_resignations:
                    self.resignation.expect(game)
        # The draw is the game's own, so that a game resumed within its opening keeps it.
        opening_plies = int((game.models < 0).sum()) + game.seed % (random_plies + 1)
        return GameStart(game, 0.0 if game.played_out else threshold, opening_plies)

    def _new_game(self, threshold: float) -> Game:
        digest = hashlib.sha256(f"{self._seed} {self._new}".encode()).digest()
        self._new += 1
        seed, draws = int.from_bytes(digest[16:24], "little"), random.Random(digest)
        opening = self._openings[int(draws.random() * len(self._openings))]
        return replace(
            unsearched_game(digest[:16].hex(), opening.sfen, opening.moves),
            worker=self._name,
            seed=seed,
            settings=settings_text(self._search, self._selfplay, threshold),
            played_out=draws.random() < self._selfplay.played_out_share or threshold == 0,
        )

    def note_finished(self, game: Game) -> None:
        with self._lock:
            self.finished += 1
            if game.played_out and self._selfplay.false_resignations:
                self.resignation.learn(game)

    def waiting(self) -> list[Game]:
        """Saved games that no slot has taken yet."""
        with self._lock:
            return list(self._resumed)
