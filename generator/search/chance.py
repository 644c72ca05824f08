"""A search's random numbers. They follow from the slot's `random_state` alone."""

import math

from generator.search.tree import Slot
from kifumill_core.jit import inline, routine
from kifumill_core.jit.hashing import mix

_FRACTION = 2**52


@inline
def seed_draws(slot: Slot, seed: int) -> None:
    """Each ply of a game has a stream of its own, so a resumed game draws as it would have."""
    slot.random_state = mix(seed, slot.ply)


@inline
def uniform(slot: Slot) -> float:
    """Strictly between 0 and 1."""
    slot.random_state = mix(slot.random_state, 1)
    return ((slot.random_state & _FRACTION - 1) + 0.5) / _FRACTION


@inline
def gumbel(slot: Slot) -> float:
    """A standard Gumbel variate."""
    return -math.log(-math.log(uniform(slot)))


@routine
def log_gamma_draw(slot: Slot, shape: float) -> float:
    """The logarithm of a gamma variate, by Marsaglia and Tsang's method for shape + 1."""
    centre = shape + 2 / 3
    while True:
        normal = math.sqrt(-2 * math.log(uniform(slot))) * math.cos(2 * math.pi * uniform(slot))
        cube = (1 + normal / math.sqrt(9 * centre)) ** 3
        if cube <= 0:
            continue
        if math.log(uniform(slot)) < normal * normal / 2 + centre * (1 - cube + math.log(cube)):
            return math.log(centre * cube) + math.log(uniform(slot)) / shape
