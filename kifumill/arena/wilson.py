"""Wilson's interval for a share of wins. It stays sound for few games and lopsided scores."""

import math


def wilson_interval(wins: float, games: float, z: float) -> tuple[float, float]:
    """Where the true share of wins lies, to `z` standard errors. With no games it is 0 to 1."""
    variance = wins * (games - wins) / games if games else 0.0
    centre, reach, scale = wins + z * z / 2, z * math.sqrt(variance + z * z / 4), games + z * z
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)
