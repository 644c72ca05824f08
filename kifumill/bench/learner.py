"""`bench learner` and `bench replay`: training speed, and the cost of drawing a minibatch."""

import statistics
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from kifumill.bench.games import random_games
from kifumill.bench.timing import interleaved_rates, median_ratio
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.network.initial import random_weights
from kifumill_core.replay.samples import Samples, game_samples
from kifumill_core.replay.window import Window
from trainer.backends.protocol import Backend, LossSums, State
from trainer.backends.registry import open_backend
from trainer.learner.prefetch import Prefetcher

_REPLAY_ROUNDS = 25
"""Short turns, because the difference sought is smaller than a machine's drift in a second."""
_REPLAY_NETWORK = NetworkSettings(blocks=4, channels=64)


def random_samples() -> Samples:
    """Training samples from random games."""
    return game_samples(random_games())


def filled_window(samples: Samples, size: int) -> Window:
    """Repeats take rows of their own, so the window spans as much memory as a real one."""
    window = Window(size)
    while len(window) < size:
        window.add(samples)
    return window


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
