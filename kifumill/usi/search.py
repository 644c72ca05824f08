"""One model's search for one move at a time."""

import gc
import math
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from generator.evaluators.interface import Evaluator, model_tag
from generator.evaluators.registry import open_evaluator
from generator.evaluators.soundness import SoundEvaluator
from generator.matches.players import at_full_strength
from generator.search.forest import Forest, Group
from generator.search.tree import ROOT
from kifumill.usi.analysis import mating_line, opinion
from kifumill_core.config import Config
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.formats.openings import parse_position
from kifumill_core.model.trial import read_user_model
from kifumill_core.records.game import Game, unsearched_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.position import Position

MOST_NODES = 100_000
INFO_SECONDS = 0.5
_SEARCH_PLIES = 1024
"""Room beyond the game so far, so that the search never meets a move limit."""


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


class UsiSearch:
    def __init__(self, evaluator: Evaluator, search: SearchSettings) -> None:
        self.evaluator, self._search = SoundEvaluator(evaluator), at_full_strength(search)
        self._group = Group(0, 1)

    @classmethod
    def load(cls, model: Path, config: Config, gpu: int) -> "UsiSearch":
        """With every kernel that a move needs loaded, so that the first is as quick as any."""
        checked, _ = read_user_model(model)
        thinker = cls(open_evaluator(checked, config.evaluator, gpu, 1), config.search)
        shuffle = " 5i5h 5a5b 5h5i 5b5a" * 3
        position = read_position(f"sfen {START_SFEN} moves{shuffle}")
        thinker.best_move(position, 4, lambda: math.inf, lambda _: None)
        gc.freeze()  # a full collection of the libraries' objects would stall a move
        return thinker

    def best_move(
        self,
        position: Position,
        nodes: int | None,
        deadline: Callable[[], float],
        tell: Callable[[str], None],
        resign_below: float = 0.0,
    ) -> str:
        """A move, `resign` or `win`. The deadline is on the monotonic clock, and may change."""
        if position.outcome():
            return "resign"
        if position.can_declare():
            return "win"
        if line := mating_line(position.sfen()):
            tell(f"info depth {len(line)} score mate {len(line)} pv {' '.join(line)}")
            return line[0]
        forest, began = self._plant(position, nodes, resign_below), time.monotonic()

        def report(chosen: str | None = None) -> None:
            score, line = opinion(forest.trees, position.turn == "white", chosen)
            visits = max(1, int(forest.trees.nodes[0, ROOT]["visits"]) - 1)
            seconds = time.monotonic() - began
            if line:
                tell(
                    f"info depth {len(line)} time {seconds * 1000:.0f} nodes {visits} "
                    f"nps {visits / seconds:.0f} score {score} pv {' '.join(line)}"
                )

        game = self._grow(forest, deadline, report)
        move = None if game.has_result else game.moves[-1]
        report(move)
        return move or "resign"

    def _plant(self, position: Position, nodes: int | None, resign_below: float) -> Forest:
        """Gumbel plans for a known number of simulations. PUCT can stop after any.

        There is no cache: a step returns only at a miss, and the clock is read between steps.
        """
        search = replace(
            self._search,
            simulations=min(nodes or MOST_NODES, MOST_NODES),
            algorithm=self._search.algorithm if nodes else "puct",
        )
        rules = SelfPlaySettings(max_plies=len(position.move_codes) + _SEARCH_PLIES)
        forest = Forest(1, search, rules, 0, single_moves=True)
        game = unsearched_game("0" * 32, position.start_sfen, position.move_codes)
        forest.seat(0, game, resign_below)
        return forest

    def _grow(
        self, forest: Forest, deadline: Callable[[], float], report: Callable[[], None]
    ) -> Game:
        group, tag = self._group, model_tag(self.evaluator, 0)
        stopped: list[Game] = []
        reported = before = time.monotonic()
        while True:
            forest.step(group, lambda seat: stopped.append(forest.vacate(seat)), tag)
            if stopped:
                return stopped[0]
            self.evaluator.evaluate(group.leaves, group.rows)
            now = time.monotonic()
            if now + 2 * (now - before) >= deadline():
                forest.hurry(0)
            elif now > reported + INFO_SECONDS:
                report()
                reported = now
            before = now
