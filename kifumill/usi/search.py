"""One model's search for one move at a time."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator
from generator.evaluators.lineup import Lineup
from generator.evaluators.registry import open_evaluator
from generator.search.driver import Group, drive_here
from generator.search.forest import OPEN_PLIES, Forest, SearchResult
from generator.search.settings import at_full_strength
from generator.search.tree import ROOT
from kifumill.usi.analysis import mating_line, opinion
from kifumill_core.config import Config
from kifumill_core.config.play import SearchSettings
from kifumill_core.formats.openings import parse_position
from kifumill_core.model.trial import read_user_model
from kifumill_core.shogi.notation import START_SFEN, move_to_usi
from kifumill_core.shogi.position import Position

MOST_NODES = 100_000
INFO_SECONDS = 0.5


def read_position(text: str) -> Position:
    """What follows `position`. A GUI may play on after a repetition: the count starts anew."""
    start, _, moves = " ".join(text.split()).partition(" moves")
    position = Position(parse_position(f"position {start}").sfen)
    for move in moves.split():
        position = _in_play(position)
        position.push(move)
    return _in_play(position)


def _in_play(position: Position) -> Position:
    return Position(position.sfen()) if position.outcome() else position


class _TimedSearch:
    """The USI client of the search: one root, with the clock read after every evaluation.

    There is no cache, since a step returns only at a miss.
    """

    def __init__(
        self,
        position: Position,
        search: SearchSettings,
        deadline: Callable[[], float],
        tell: Callable[[str], None],
        only: Sequence[int],
    ) -> None:
        last_ply = len(position.move_codes) + OPEN_PLIES
        self.groups, self._forest = [Group(0, 1)], Forest(1, search, last_ply, 0)
        self._forest.set_root(0, position.start_sfen, position.move_codes, last_ply)
        self._forest.start(0, only=only)
        self._white_moves, self._deadline, self._tell = position.turn == "white", deadline, tell
        self._began = self._reported = self._stepped = time.monotonic()

    def run(self, lineup: Lineup) -> SearchResult:
        drive_here(self, lineup)
        return self._forest.take_result(0)

    def has_work(self) -> bool:
        return bool(self.groups[0].rows) or not self._forest.finished(self.groups[0])

    def step(self, group: Group, model: int, first_row: int) -> None:
        now = time.monotonic()
        if now + 2 * (now - self._stepped) >= self._deadline():
            self._forest.hurry(0)
        elif now > self._reported + INFO_SECONDS:
            self.report()
            self._reported = now
        self._stepped = now
        self._forest.step(group, model, first_row)

    def report(self, chosen: str | None = None) -> None:
        trees, seconds = self._forest.trees, time.monotonic() - self._began
        score, line = opinion(trees, self._white_moves, chosen)
        visits = max(1, int(trees.nodes[0, ROOT]["visits"]) - 1)
        if line:
            self._tell(
                f"info depth {len(line)} time {seconds * 1000:.0f} nodes {visits} "
                f"nps {visits / seconds:.0f} score {score} pv {' '.join(line)}"
            )


class UsiSearch:
    """A loaded model that answers one `go` at a time."""

    def __init__(self, evaluator: Evaluator, search: SearchSettings) -> None:
        self.description = evaluator.description
        self._lineup, self._search = Lineup(evaluator), at_full_strength(search)

    @classmethod
    def load(cls, model: Path, config: Config, gpu: int) -> "UsiSearch":
        """With every kernel that a move needs loaded, so that the first is as quick as any."""
        checked, _ = read_user_model(model)
        searcher = cls(open_evaluator(checked, config.evaluator, gpu, 1), config.search)
        shuffle = " 5i5h 5a5b 5h5i 5b5a" * 3
        position = read_position(f"sfen {START_SFEN} moves{shuffle}")
        searcher.best_move(position, 4, lambda: math.inf, lambda _: None)
        gc.freeze()  # a full collection of the libraries' objects would stall a move
        return searcher

    def best_move(
        self,
        position: Position,
        nodes: int | None,
        deadline: Callable[[], float],
        tell: Callable[[str], None],
        resign_below: float = 0.0,
        only: Sequence[int] = (),
    ) -> str:
        """A move, `resign` or `win`. `tell` gets the `info` lines.

        The deadline is on the monotonic clock, and may change. `only` is as for `Forest.start`.
        """
        if outcome := position.outcome(declare=True):
            return "win" if outcome.ending == "declaration" else "resign"
        if not only and (line := mating_line(position.sfen())):
            tell(f"info depth {len(line)} score mate {len(line)} pv {' '.join(line)}")
            return line[0]
        # Gumbel plans for a known number of simulations. PUCT can stop after any.
        settings = replace(
            self._search,
            simulations=min(nodes or MOST_NODES, MOST_NODES),
            algorithm=self._search.algorithm if nodes else "puct",
        )
        search = _TimedSearch(position, settings, deadline, tell, only)
        result = search.run(self._lineup)
        move = None if result.value < resign_below else move_to_usi(result.move)
        search.report(move)
        return move or "resign"
