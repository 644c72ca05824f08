"""One search thread's games."""

import threading
from collections.abc import Callable
from itertools import pairwise

from generator.search.forest import Forest, Group
from generator.selfplay.starts import GameStarter
from kifumill_core.records.game import Game


class Table:
    """A forest whose seats the starter keeps filled.

    One thread steps it. The lock is held meanwhile, so others see each game between two steps.
    """

    def __init__(
        self, forest: Forest, groups: int, starter: GameStarter, on_game: Callable[[Game], None]
    ) -> None:
        seats = len(forest.trees.seat)
        bounds = [seats * index // groups for index in range(groups + 1)]
        self.groups = [Group(first, end) for first, end in pairwise(bounds)]
        self.forest, self._starter, self._on_game = forest, starter, on_game
        self._lock = threading.Lock()

    def fill(self, seat: int) -> None:
        if start := self._starter.next_start():
            self.forest.seat(seat, *start)

    def step(self, group: Group, model: int = 0, first_row: int = 0) -> None:
        with self._lock:
            self.forest.step(group, self._finish, model, first_row)

    def _finish(self, seat: int) -> None:
        game = self.forest.vacate(seat)
        self._on_game(game)
        self._starter.note_finished(game)
        self.fill(seat)

    def unfinished(self) -> list[Game]:
        games: list[Game] = []
        for group in self.groups:  # a group at a time, so that play is never held up for long
            with self._lock:
                occupied, seats = self.forest.occupied_seats(), range(group.first, group.end)
                games += (self.forest.game(seat) for seat in seats if seat in occupied)
        return games
