"""What self-play has done, and at what rate."""

import msgspec

from generator.selfplay.opponents import OpponentTotals
from kifumill_core.run.reports.worker import PLAYING, WorkerReport

_DEVICE_BOUND = 0.9


class PlayStats(msgspec.Struct, frozen=True):
    """Totals since the start."""

    games: int = 0
    positions: int = 0
    """Moves played, in unfinished games too."""
    trainable: int = 0
    """Positions that can be trained on, in the finished games."""
    evaluations: int = 0
    batches: int = 0
    batch_rows: int = 0
    """The room in those batches."""
    cache_hits: int = 0
    device_seconds: float = 0.0
    seconds: float = 0.0
    generation: int = 0
    device: str = ""
    """What answered the latest batch."""
    fallback: str = ""
    """Why that runs at a higher precision than was asked for, if it does."""
    fault: str = ""
    """Why play is held up, if it is."""
    resign_below: float = 0.0
    opponents: OpponentTotals = msgspec.field(default_factory=OpponentTotals)

    def since(self, earlier: "PlayStats") -> WorkerReport:
        """The state of play now, with its rates between `earlier` and now."""
        seconds = max(self.seconds - earlier.seconds, 1e-9)
        evaluations = self.evaluations - earlier.evaluations
        hits = self.cache_hits - earlier.cache_hits
        busy = min(1.0, (self.device_seconds - earlier.device_seconds) / seconds)
        return WorkerReport(
            state=PLAYING,
            device=self.device,
            fallback=self.fallback,
            generation=self.generation,
            resign_below=self.resign_below,
            positions_per_second=(self.positions - earlier.positions) / seconds,
            evaluations_per_second=evaluations / seconds,
            batch_fill=evaluations / max(1, self.batch_rows - earlier.batch_rows),
            cache_hit_rate=hits / max(1, hits + evaluations),
            device_busy=busy,
            bottleneck="device" if busy >= _DEVICE_BOUND else "search",
            opponent_games=self.opponents.finished,
            opponent_games_discarded=self.opponents.discarded,
            opponent_games_missed=self.opponents.missed,
            opponent_fault=self.opponents.fault,
        )
