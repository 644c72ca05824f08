"""Each worker's throughput, as a row of the page's table."""

from typing import NamedTuple

import numpy as np

from kifumill_core.run.throughput import Throughput
from kifumill_core.system.text import printable

_TRACE_STEPS = 80


class WorkerRow(NamedTuple):
    """One worker's line in the report."""

    name: str
    positions: int
    rate: float
    """Positions/s, over the spans in which it played."""
    trace: str
    """The points of an SVG polygon in a square of side 100. All workers share the scales."""


def worker_rows(throughput: Throughput) -> list[WorkerRow]:
    """A row for each worker that has played, by name."""
    named = sorted((printable(name), counts) for name, counts in throughput.workers.items())
    if any(throughput.others):
        named.append(("(earlier workers, together)", throughput.others))
    named = [(name, counts) for name, counts in named if any(counts)]
    if not named:
        return []
    seconds, counts = np.array(throughput.seconds), np.array([counts for _, counts in named])
    starts = np.arange(0, len(seconds), -(-len(seconds) // _TRACE_STEPS))
    lengths = np.add.reduceat(seconds, starts)
    rates = np.add.reduceat(counts, starts, axis=1) / lengths
    edges = np.cumsum([0, *lengths]) * 100 / lengths.sum()
    heights = np.minimum(1, rates / (rates[: len(throughput.workers)].max(initial=0) or 1)) * 92
    return [
        WorkerRow(name, played.sum(), played.sum() / seconds[played > 0].sum(), _trace(edges, tops))
        for (name, _), played, tops in zip(named, counts, heights, strict=True)
    ]


def _trace(edges: np.ndarray, heights: np.ndarray) -> str:
    steps = zip(edges[:-1], edges[1:], 100 - heights, strict=True)
    corners = (f"{left:.1f},{top:.0f} {right:.1f},{top:.0f}" for left, right, top in steps)
    return f"0,100 {' '.join(corners)} 100,100"
