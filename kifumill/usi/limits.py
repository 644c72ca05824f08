"""What a `go` command allows."""

from dataclasses import dataclass
from itertools import pairwise

_MOVES_TO_GO = 30
_DEFAULT_SECONDS = 1.0
_TIMES = ("btime", "wtime", "binc", "winc", "byoyomi", "movetime")


@dataclass(frozen=True)
class Limits:
    nodes: int | None
    seconds: float | None
    open_ended: bool
    """No `bestmove` may come before `stop` or `ponderhit`."""


def read_limits(words: list[str], turn: str, margin_ms: int) -> Limits:
    """From the words after `go`. With no limit that we know, a move takes a second."""
    numbers = {}
    for name, value in pairwise(words):
        if value.removeprefix("-").isdecimal() and len(value) < 19:
            numbers[name] = max(0, int(value))
    if "infinite" in words:
        return Limits(None, None, open_ended=True)
    nodes = max(1, numbers["nodes"]) if "nodes" in numbers else None
    seconds = None if nodes else _DEFAULT_SECONDS
    # Match runners send clocks of zero beside a node count, to mean that there is no clock.
    if any(numbers[name] or not nodes for name in _TIMES if name in numbers):
        seconds = _milliseconds(numbers, turn[0], margin_ms) / 1000
    return Limits(nodes, seconds, open_ended="ponder" in words)


def _milliseconds(numbers: dict[str, int], side: str, margin: int) -> float:
    """The increment may be credited only after the move, so it is never counted on."""
    clock, increment = numbers.get(f"{side}time", 0), numbers.get(f"{side}inc", 0)
    each_move = numbers.get("byoyomi", 0) or numbers.get("movetime", 0)
    wanted = clock / _MOVES_TO_GO + increment + each_move
    return max(0.0, min(wanted, clock / 2 + each_move) - margin)
