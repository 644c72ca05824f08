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
    ignored_settings: str = ""
    """The trainer's settings that this worker is too old to follow, parted by commas."""

    def __str__(self) -> str:
        if self.state != PLAYING:
            return self.state
        return (
            f"model {self.generation}, {self.positions_per_second:,.0f} positions/s, "
            f"{self.evaluations_per_second:,.0f} evaluations/s, batch fill {self.batch_fill:.0%}, "
            f"cache hits {self.cache_hit_rate:.0%}, bottleneck: {self.bottleneck or 'not known'}"
        )
