"""The USI engine's one tree against self-play's many, on the same simulated device."""

import statistics
import time
from collections.abc import Sequence

import msgspec

from generator.evaluators.interface import Wait
from generator.evaluators.standin import StandIn
from generator.selfplay.loop import SelfPlay
from kifumill.bench.search import bench_search
from kifumill.bench.simulated_device import OnSimulatedDevice, SimulatedDevice
from kifumill.usi.options import SPINS
from kifumill.usi.search import Request, UsiSearch, tree_bytes
from kifumill_core.config import Config
from kifumill_core.records.game import Opening
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.shogi.position import Position

ROUNDS = 5


class UsiResult(msgspec.Struct):
    """The USI engine's leaves a second against self-play's, on one simulated device."""

    evals_per_second: float
    selfplay_evals_per_second: float
    device_evals_per_second: float
    ratio: float
    """The median of the rounds' ratios of the engine to self-play."""
    ratios: list[float]


class _Counted(OnSimulatedDevice):
    rows = 0

    def submit(self, leaves: Leaves, rows: int) -> Wait:
        self.rows += rows
        return super().submit(leaves, rows)


def bench_usi(
    config: Config, openings: Sequence[Opening], seconds: float, device_share: float
) -> UsiResult:
    """In each round the engine thinks for `seconds` from an empty tree, and self-play runs as long.

    The device can compute `device_share` times the leaves that self-play's search alone can make.
    """
    batch_size = config.worker.batch_size
    rate = device_share * bench_search(config, openings, 1, seconds).evals_per_second
    device = _Counted(SimulatedDevice(batch_size / rate), StandIn())
    engine = UsiSearch(device, config, batch_size, tree_bytes(SPINS["USI_Hash"].default))
    engine.load_kernels()
    settings = config.search, config.selfplay, config.worker
    play = SelfPlay(
        *settings, device, 0, name="bench", seed=0, on_game=lambda _: None, openings=openings
    )
    starts, rounds = _open_positions(openings, config), list[tuple[float, float]]()
    play.start()
    try:
        for number in range(ROUNDS):
            play.unpause()
            play.wait(seconds / 5)
            before = play.stats()
            play.wait(seconds)
            played = play.stats().since(before).evaluations_per_second
            play.pause()
            play.wait(0.05 + 5 * batch_size / rate)
            rounds.append((_think(engine, device, starts[number % len(starts)], seconds), played))
    finally:
        play.stop()
    ratios = sorted(ours / theirs for ours, theirs in rounds)
    ours, theirs = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    return UsiResult(ours, theirs, rate, statistics.median(ratios), ratios)


def _open_positions(openings: Sequence[Opening], config: Config) -> list[Position]:
    """The first of them with no check or mate, since a forced move is answered at once."""
    positions = []
    for opening in openings:
        position = Position(opening.sfen)
        for code in opening.moves:
            position.push_code(code)
        is_open = not (position.outcome(declare=True) or position.in_check())
        if is_open and not position.find_mate(config.search.dfpn_plies):
            positions.append(position)
        if len(positions) == ROUNDS:
            break
    return positions or [Position()]


def _think(engine: UsiSearch, device: _Counted, position: Position, seconds: float) -> float:
    engine = engine.resized(engine.size)
    rows, began = device.rows, time.monotonic()
    engine.best_moves(position, Request(deadline=began + seconds))
    return (device.rows - rows) / (time.monotonic() - began)
