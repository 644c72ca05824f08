"""What a `go` command allows."""

from dataclasses import dataclass, replace

_MOVES_TO_GO = 30
_DEFAULT_SECONDS = 1.0
_TIMES = ("btime", "wtime", "binc", "winc", "byoyomi", "movetime")
_NUMBERS = (*_TIMES, "nodes")
_FLAGS = ("infinite", "ponder")
_KEYWORDS = (*_NUMBERS, *_FLAGS, "searchmoves", "depth", "movestogo")


@dataclass(frozen=True)
class Limits:
    """When a search ends, and which moves it may choose from. None is no limit."""

    nodes: int | None
    seconds: float | None
    open_ended: bool
    """No `bestmove` may come before `stop` or `ponderhit`."""
    moves: tuple[str, ...] = ()
    """The words after `searchmoves`."""
    ignored: tuple[str, ...] = ()
    """The parts of the command that have no effect, such as `depth 3`."""
    saves_time: bool = False
    """The mover has a clock or an increment, so time that it leaves unused is not lost."""


def read_limits(words: list[str], turn: str, margin_ms: int) -> Limits:
    """From the words after `go`. With no limit that we know, a move takes a second."""
    numbers, moves, ignored = {}, list[str](), []
    for name, *values in _clauses(words):
        if name == "searchmoves" and values:
            moves += values
            continue
        if name in _NUMBERS and values and _is_number(values[0]) and "infinite" not in words:
            numbers[name] = max(0, int(values.pop(0)))
        elif name not in _FLAGS:
            values.insert(0, name)
        if values:
            ignored.append(" ".join(values))
    nodes = max(1, numbers["nodes"]) if "nodes" in numbers else None
    seconds = None if nodes or "infinite" in words else _DEFAULT_SECONDS
    # Match runners send clocks of zero beside a node count, to mean that there is no clock.
    if any(numbers[name] or not nodes for name in _TIMES if name in numbers):
        seconds = _milliseconds(numbers, turn[0], margin_ms) / 1000
    open_ended = any(flag in words for flag in _FLAGS)
    saves_time = any(numbers.get(turn[0] + name) for name in ("time", "inc"))
    return Limits(nodes, seconds, open_ended, tuple(moves), tuple(ignored), saves_time)


def has_clock(words: list[str]) -> bool:
    """Whether a command's words give any time."""
    return any(word in _TIMES for word in words)


def after_ponder_hit(limits: Limits, words: list[str], turn: str, margin_ms: int) -> Limits:
    """The `limits` of a `go ponder`, with the clocks in the words after `ponderhit` if it has any.

    Nothing else can change in a search that has begun, so the other words are `ignored`.
    """
    clauses = _clauses(words)
    times = [word for clause in clauses if clause[0] in _TIMES for word in clause]
    others = tuple(" ".join(clause) for clause in clauses if clause[0] not in _TIMES)
    if not times:
        return replace(limits, ignored=others)
    nodes = ["nodes", str(limits.nodes)] if limits.nodes else []
    timed = read_limits([*times, *nodes], turn, margin_ms)
    return replace(
        limits, seconds=timed.seconds, saves_time=timed.saves_time, ignored=timed.ignored + others
    )


def read_mate_limits(words: list[str]) -> Limits:
    """From the words after a `go` that has `mate`: milliseconds, or else no limit."""
    rest = [word for word in words if word not in ("mate", "infinite")]
    seconds = max(0, int(rest.pop(0))) / 1000 if rest and _is_number(rest[0]) else None
    return Limits(None, seconds, False, ignored=(" ".join(rest),) if rest else ())


def _clauses(words: list[str]) -> list[list[str]]:
    """Each keyword with the words up to the next."""
    clauses: list[list[str]] = []
    for word in words:
        if word in _KEYWORDS or not clauses:
            clauses.append([])
        clauses[-1].append(word)
    return clauses


def _is_number(word: str) -> bool:
    return word.removeprefix("-").isdecimal() and len(word) < 19


def _milliseconds(numbers: dict[str, int], side: str, margin: int) -> float:
    """USI's clock leaves out this move's increment, which may be spent as the byoyomi may."""
    each_move = numbers.get("byoyomi", 0) or numbers.get("movetime", 0)
    share = numbers.get(f"{side}time", 0) / _MOVES_TO_GO
    return max(0.0, share + numbers.get(f"{side}inc", 0) + each_move - margin)
