"""Self-play with a stand-in network on the search's own thread, to time the search alone."""

import time

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.lineup import Lineup
from generator.evaluators.standin import StandIn
from generator.search.driver import Group, drive_here
from generator.selfplay.slots import GameSlots
from generator.selfplay.starts import GameStarter
from kifumill_core.config.play import SearchSettings, SelfPlaySettings

_MOST_GAMES = 256
_RANDOM_PLIES = 100
"""Into the middle game, whose leaves cost more than the opening's."""


class TimedPlay:
    """Self-play that stops by the clock, and counts the leaves that it sends."""

    def __init__(self, games: GameSlots, evaluator: Evaluator | None = None) -> None:
        self.games, self.groups, self._lineup = games, games.groups, Lineup(evaluator or StandIn())
        self._until, self._leaves, self._moves = 0.0, 0, 0
        for slot in range(games.groups[-1].end):
            games.fill(slot)

    def play(self, until: float) -> tuple[int, int]:
        """Play at least one step. Gives the leaves evaluated, and their legal moves."""
        self._until, self._leaves, self._moves = until, 0, 0
        drive_here(self, self._lineup)
        return self._leaves, self._moves

    def has_work(self) -> bool:
        return time.perf_counter() < self._until or not self._leaves

    def step(self, group: Group, model: int, first_row: int) -> None:
        self.games.step(group, model, first_row)
        self._leaves += group.rows
        self._moves += int(group.leaves.offsets[group.rows])


def thread_rate(
    search: SearchSettings, selfplay: SelfPlaySettings, batch_size: int, seconds: float
) -> float:
    """Leaves that one thread gives in a second of its own CPU time. Its games are thrown away."""
    selfplay = replace(selfplay, random_plies=_RANDOM_PLIES, max_plies=4 * _RANDOM_PLIES)
    starter = GameStarter(search, selfplay, "timing", 0, ())
    games = GameSlots(
        *(min(batch_size, _MOST_GAMES), 1, search, selfplay, 0),
        next_start=starter.next_start,
        on_game=starter.note_finished,
    )
    play = TimedPlay(games)
    play.play(time.perf_counter() + seconds / 4)  # loads the kernels and touches the trees' memory
    started = time.thread_time()
    leaves, _ = play.play(time.perf_counter() + seconds)
    return leaves / (time.thread_time() - started)
