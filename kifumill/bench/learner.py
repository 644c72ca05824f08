"""`bench learner` and `bench replay`: training speed, and the cost of drawing a minibatch."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.network.initial import random_weights
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.replay.samples import Samples, game_samples
from kifumill_core.replay.window import Window
from kifumill_core.shogi.position import Position
from trainer.backends.protocol import Backend, LossSums, State
from trainer.backends.registry import open_backend
from trainer.learner.prefetch import Prefetcher

_REPLAY_ROUNDS = 25
"""Short turns, because the difference sought is smaller than a machine's drift in a second."""
_GAMES, _PLIES, _TARGET_MOVES = 40, 150, 32
_REPLAY_NETWORK = NetworkSettings(blocks=4, channels=64)


def random_games(seed: int = 0) -> list[Game]:
    """Random games, with policy targets about as long as Gumbel's."""
    rng = random.Random(seed)
    return [_random_game(rng) for _ in range(_GAMES)]


def random_samples(seed: int = 0) -> Samples:
    """Training samples from random games."""
    return game_samples(random_games(seed))


def filled_window(samples: Samples, size: int) -> Window:
    """Repeats take rows of their own, so the window spans as much memory as a real one."""
    window = Window(size)
    while len(window) < size:
        window.add(samples)
    return window


def call_rate(action: Callable[[], object], seconds: float) -> float:
    """Calls a second, over at least one call."""
    calls, started = 0, time.perf_counter()
    while calls == 0 or time.perf_counter() - started < seconds:
        action()
        calls += 1
    return calls / (time.perf_counter() - started)


def interleaved_rates(
    actions: Sequence[Callable[[], object]], seconds: float, rounds: int = 5
) -> list[list[float]]:
    """Each action's rate in each round. They take turns, so that drift hits all alike."""
    for action in actions:
        action()  # the first call compiles, tunes and allocates
    turns = [[call_rate(action, seconds / rounds) for action in actions] for _ in range(rounds)]
    return [list(rates) for rates in zip(*turns, strict=True)]


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """The median of the ratios of two series, round by round."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def fresh_backend(network: NetworkSettings, settings: LearnerSettings, gpu: int) -> Backend:
    """The back end that `settings` ask for, holding the network's first weights."""
    backend = open_backend(settings, gpu)
    backend.restore(State.first(random_weights(network, network.seed)))
    return backend


def training_step(
    network: NetworkSettings, settings: LearnerSettings, gpu: int
) -> Callable[[], None]:
    """One whole step as the learner takes it: draw, forward, backward, clip and update."""
    samples, rng = random_samples(), np.random.default_rng(0)
    window, backend = filled_window(samples, samples.rows), fresh_backend(network, settings, gpu)
    minibatches = Prefetcher(
        lambda: window.draw(settings.batch_size, rng, settings.mirror), ahead=int(backend.on_gpu)
    )

    def step() -> None:
        backend.step(minibatches.next(), settings.learning_rate / 10)

    return step


def first_losses(network: NetworkSettings, settings: LearnerSettings, gpu: int) -> list[LossSums]:
    """Of a few steps on one minibatch, which are the same on every device but for rounding."""
    samples, backend = random_samples(), fresh_backend(network, settings, gpu)
    window = filled_window(samples, samples.rows)
    minibatch = window.draw(settings.batch_size, np.random.default_rng(0), settings.mirror)
    return backend.read_losses([backend.step(minibatch, settings.learning_rate) for _ in range(5)])


def training_speed(
    network: NetworkSettings, settings: LearnerSettings, gpu: int, seconds: float, threads: int = 1
) -> float:
    """Samples a second: the median of five rounds."""
    step = training_step(network, settings, gpu)
    with threadpool_limits(threads):
        return settings.batch_size * statistics.median(interleaved_rates([step], seconds)[0])


def replay_costs(small: int, large: int, batch_size: int, seconds: float) -> dict[str, float]:
    """The time to draw a minibatch from two windows, and to train a 4x64 network on one."""
    samples, rng = random_samples(), np.random.default_rng(0)

    def drawing(size: int) -> Callable[[], object]:
        window = filled_window(samples, size)

        def draw() -> object:
            minibatch = window.draw(batch_size, rng, mirror=True)
            return minibatch.policy(), minibatch.legal()

        return draw

    step = training_step(_REPLAY_NETWORK, LearnerSettings(batch_size=batch_size), -1)
    with threadpool_limits(1):
        actions = [drawing(small), drawing(large), step]
        few, many, steps = interleaved_rates(actions, seconds / 3, _REPLAY_ROUNDS)
    return {
        "batch_size": batch_size,
        "small_window": small,
        "large_window": large,
        "small_ms": 1000 / statistics.median(few),
        "large_ms": 1000 / statistics.median(many),
        "step_ms": 1000 / statistics.median(steps),
        "large_over_small": median_ratio(few, many),
        "share_of_step": median_ratio(steps, many),
    }


def _random_game(rng: random.Random) -> Game:
    position = Position()
    offsets, targets = [0], []
    while position.outcome() is None and len(offsets) <= _PLIES:
        legal = position.legal_codes()
        moves = rng.sample(legal, min(len(legal), _TARGET_MOVES))
        targets += moves
        offsets.append(len(targets))
        position.push_code(moves[0])
    plies = len(offsets) - 1
    return Game(
        id=rng.randbytes(16).hex(),
        start_sfen=position.start_sfen,
        move_codes=np.array(position.move_codes, np.uint16),
        ending="unknown",
        winner=rng.choice(("black", "white")),
        has_result=True,
        search_values=np.full(plies, 0.5, np.float32),
        full_search=np.ones(plies, np.bool_),
        models=np.full(plies, NO_MODEL, np.int32),
        policy_offsets=np.array(offsets, np.int32),
        policy_codes=np.array(targets, np.uint16),
        policy_weights=np.array([rng.randint(1, 2000) for _ in targets], np.uint16),
    )
