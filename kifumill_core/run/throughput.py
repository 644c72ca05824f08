"""RUN/history/throughput.json: the positions that each worker played, over the whole run.

Time is running time, in spans. When there are too many, neighbours merge, so the file stays
bounded and no position is lost.
"""

from collections.abc import Mapping

import msgspec

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.versioned_json import read_stored, write_stored

THROUGHPUT_FORMAT = 1
MOST_SPANS = 240
MOST_WORKERS = 512


class Throughput(msgspec.Struct, kw_only=True):
    """Series that each have one entry a span."""

    format: int = THROUGHPUT_FORMAT
    span_seconds: float = 0.0
    """The last span takes readings until it is this long."""
    seconds: list[float] = []
    """The length of each span."""
    workers: dict[str, list[int]] = {}
    """Positions in each span. The worker that has been gone longest comes first."""
    others: list[int] = []
    """The same for all the workers that there is no more room to name."""

    def __post_init__(self) -> None:
        lengths = {len(series) for series in (self.others, *self.workers.values())}
        if lengths != {len(self.seconds)} or min(self.seconds, default=1) <= 0:
            raise ValueError("its series do not match its spans")

    def add(self, seconds: float, rates: Mapping[str, float]) -> None:
        """Note that workers played at these positions/s for `seconds`."""
        if not self.seconds or self.seconds[-1] >= self.span_seconds:
            self._begin_span()
        self.seconds[-1] = round(self.seconds[-1] + max(seconds, 0.001), 3)
        for name, rate in rates.items():
            series = self.workers.pop(name, None) or [0] * len(self.seconds)
            series[-1] += round(rate * seconds)
            self.workers[name] = series
        for name in list(self.workers)[:-MOST_WORKERS]:
            self.others = [a + b for a, b in zip(self.others, self.workers.pop(name), strict=True)]

    def _begin_span(self) -> None:
        everyone = [self.others, *self.workers.values()]
        if len(self.seconds) >= MOST_SPANS:
            _merge_pairs(self.seconds)
            for series in everyone:
                _merge_pairs(series)
            # A little under the mean, or a reading that comes early would lengthen the span.
            self.span_seconds = 0.98 * sum(self.seconds) / len(self.seconds)
        self.seconds.append(0.0)
        for series in everyone:
            series.append(0)


def read_throughput(run: RunFolder) -> Throughput:
    """Empty if the file is missing or damaged: it is only a record for people."""
    return read_stored(run.throughput, Throughput, THROUGHPUT_FORMAT) or Throughput()


def write_throughput(run: RunFolder, throughput: Throughput) -> None:
    """Replace the file."""
    path = run.throughput
    path.parent.mkdir(exist_ok=True)
    for draft in path.parent.glob(f".{path.name}.*.tmp"):  # of a killed recorder
        draft.unlink()
    write_stored(path, throughput)


def _merge_pairs(series: list) -> None:
    series[:] = [sum(series[start : start + 2]) for start in range(0, len(series), 2)]
