"""What a worker tells its trainer about itself. Reading it needs no kernels.

This one struct goes from the search's totals to the wire, the collector's report and `status`.
"""

from typing import Annotated

import msgspec

PLAYING = "playing"

Figure = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
"""The bounds keep out NaN and infinity, which JSON cannot hold."""


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    """Rates are over the last few seconds, and means over all play since the worker started."""

    state: str = "starting"
    """`PLAYING`, or what play is waiting for."""
    device: str = ""
    fallback: str = ""
    """Why the model runs at a higher precision than was asked for, if it does."""
    device_busy: Figure = 0.0
    """The share of the time for which the device had a batch."""
    generation: int = -1
    positions_per_second: Figure = 0.0
    evaluations_per_second: Figure = 0.0
    batch_fill: Figure = 0.0
    cache_hit_rate: Figure = 0.0
    bottleneck: str = ""
    resign_below: Figure = 0.0
    mean_positions_per_second: Figure = 0.0
    mean_batch_fill: Figure = 0.0
    opponent_games: int = 0
    """Finished against engines. This and the next two count from the latest change of settings."""
    opponent_games_discarded: int = 0
    opponent_games_missed: int = 0
    """Self-play instead, since no engine had room or none was working."""
    opponent_fault: str = ""
    """Why an opponent gets no games, if one does not."""

    @property
    def against_engines(self) -> str:
        """The three counts in words, or nothing if all are 0."""
        counts = self.opponent_games, self.opponent_games_discarded, self.opponent_games_missed
        words = "{:,} games against engines, {:,} discarded, {:,} left to self-play"
        return words.format(*counts) if any(counts) else ""

    def __str__(self) -> str:
        if self.state != PLAYING:
            return self.state
        return (
            f"model {self.generation}, {self.positions_per_second:,.0f} positions/s, "
            f"{self.evaluations_per_second:,.0f} evaluations/s, batch fill {self.batch_fill:.0%}, "
            f"cache hits {self.cache_hit_rate:.0%}, bottleneck: {self.bottleneck or 'not known'}"
        ) + (self.against_engines and f"; {self.against_engines}")
