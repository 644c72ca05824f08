"""Random numbers, which depend only on the game's seed and the ply, so a game resumes exactly."""

import math
from typing import Any

from kifumill_core.jit import inline, routine
from kifumill_core.jit.hashing import mix

_FRACTION = 2**52


@inline
def uniform(seat: Any) -> float:
    """Strictly between 0 and 1."""
    seat.random_state = mix(seat.random_state, 1)
    return ((seat.random_state & _FRACTION - 1) + 0.5) / _FRACTION


@inline
def gumbel(seat: Any) -> float:
    return -math.log(-math.log(uniform(seat)))


@routine
def log_gamma_draw(seat: Any, shape: float) -> float:
    """The logarithm of a gamma variate, by Marsaglia and Tsang's method for shape + 1."""
    centre = shape + 2 / 3
    while True:
        normal = math.sqrt(-2 * math.log(uniform(seat))) * math.cos(2 * math.pi * uniform(seat))
        cube = (1 + normal / math.sqrt(9 * centre)) ** 3
        if cube <= 0:
            continue
        if math.log(uniform(seat)) < normal * normal / 2 + centre * (1 - cube + math.log(cube)):
            return math.log(centre * cube) + math.log(uniform(seat)) / shape
