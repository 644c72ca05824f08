"""One device's work: playing varied lines, and judging the positions where lines end."""

import random
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from generator.evaluators.interface import Evaluator
from generator.labelling.blocks import Block, Labels, Roots
from generator.labelling.labeller import Labeller
from kifumill.data.openings.lines import Line, Verdict, replayed
from kifumill_core.config import Config
from kifumill_core.shogi.board import BOARD
from kifumill_core.shogi.packing import read_board
from kifumill_core.shogi.position import Position


class Method(msgspec.Struct, frozen=True):
    """How lines are played and judged."""

    plies: int
    simulations: int
    """For the judging search. A move of the model's own play gets `search.simulations`."""
    temperature: float


class Scout:
    """A line depends only on its seed, and a verdict only on its line."""

    def __init__(self, evaluator: Evaluator, config: Config, method: Method, gpu: int) -> None:
        self._method = method
        self._judge = Labeller(evaluator, config, method.simulations, gpu)
        # Its trees take memory, and a job that reads records never needs them.
        self._player = cache(partial(Labeller, evaluator, config, config.search.simulations, gpu))

    def play(self, seeds: Sequence[str]) -> list[Line]:
        """A line for each seed, whose moves are drawn from the policies of their searches."""
        games = [(Position(), random.Random(seed)) for seed in seeds]
        for _ in range(self._method.plies):
            # Games that have had the same moves so far share one search.
            alike: dict[tuple[int, ...], list[tuple[Position, random.Random]]] = {}
            for position, draws in games:
                if not position.outcome(declare=True):
                    alike.setdefault(tuple(position.move_codes), []).append((position, draws))
            results = _search(self._player(), [group[0][0] for group in alike.values()])
            for group, found in zip(alike.values(), results, strict=True):
                bounds = _bounds(found.policy, self._method.temperature)
                for position, draws in group:
                    position.push_code(found.codes[bounds.searchsorted(draws.random(), "right")])
        return [Line.of(position) for position, _ in games]

    def judge(self, lines: Sequence[Line]) -> list[Verdict]:
        """In step with the lines, none of whose games may be over."""
        results = _search(self._judge, [replayed(line.sfen, line.moves) for line in lines])
        pairs = zip(lines, results, strict=True)
        return [Verdict(line, found.value, found.move) for line, found in pairs]


class _Found(NamedTuple):
    """One search's result, as in `Labels`."""

    value: float
    move: int
    codes: NDArray[np.uint16]
    policy: NDArray[np.float32]


def _search(labeller: Labeller, positions: Sequence[Position]) -> list[_Found]:
    results: list[_Found] = []

    def take(labels: Labels) -> None:
        for row, count in enumerate(labels.counts):
            value, move = float(labels.values[row]), int(labels.moves[row])
            codes, policy = labels.codes[row, :count], labels.policies[row, :count]
            results.append(_Found(value, move, codes, policy))

    size = labeller.block_size
    parts = (positions[first : first + size] for first in range(0, len(positions), size))
    labeller.label(Block(_roots_of(part), np.arange(len(part)), True, take) for part in parts)
    return results


def _roots_of(positions: Sequence[Position]) -> Roots:
    boards = bytearray().join(each.boards.tobytes() for each in positions)
    starts = bytearray().join(read_board(each.start_sfen)[0].tobytes() for each in positions)
    plies = np.array([len(each.move_codes) for each in positions], np.int32)
    first_numbers = np.array([read_board(each.start_sfen)[1] for each in positions], np.int32)
    return Roots(
        np.frombuffer(boards, BOARD),
        np.frombuffer(starts, BOARD),
        np.fromiter(chain.from_iterable(each.move_codes for each in positions), np.uint16),
        plies.cumsum(dtype=np.int32) - plies,
        plies,
        first_numbers + plies,
    )


def _bounds(policy: NDArray[np.float32], temperature: float) -> NDArray[np.float64]:
    """Where each move's share of the span from 0 to 1 ends."""
    ends = np.cumsum((policy / policy.max()).astype(np.float64) ** (1 / temperature))
    return np.asarray(ends / ends[-1])
