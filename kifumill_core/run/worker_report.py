"""What a worker tells its trainer about itself. Reading it needs no kernels."""

from collections.abc import Mapping

import msgspec

PLAYING = "playing"


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    """Rates are over the last few seconds, and means over all play since the worker started."""

    state: str = "starting"
    """`PLAYING`, or what play is waiting for."""
    device: str = ""
    fallback: str = ""
    """Why the model runs at a higher precision than was asked for, if it does."""
    device_busy: float = 0.0
    """The share of the time for which the device had a batch."""
    generation: int = -1
    positions_per_second: float = 0.0
    evaluations_per_second: float = 0.0
    batch_fill: float = 0.0
    cache_hit_rate: float = 0.0
    bottleneck: str = ""
    resign_below: float = 0.0
    mean_positions_per_second: float = 0.0
    mean_batch_fill: float = 0.0

    def __str__(self) -> str:
        if self.state != PLAYING:
            return self.state
        return (
            f"model {self.generation}, {self.positions_per_second:,.0f} positions/s, "
            f"{self.evaluations_per_second:,.0f} evaluations/s, batch fill {self.batch_fill:.0%}, "
            f"cache hits {self.cache_hit_rate:.0%}, bottleneck: {self.bottleneck or 'not known'}"
        )


def parse_report(fields: Mapping[str, object]) -> WorkerReport:
    try:
        return msgspec.convert(fields, WorkerReport)
    except msgspec.ValidationError:
        return WorkerReport(state="sends a report of another version")
