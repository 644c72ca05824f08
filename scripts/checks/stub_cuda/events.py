"""Reads the trace that the stubs write, and holds the rules that every GPU path must keep."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

Environment = dict[str, str]


class Event(NamedTuple):
    """A line of the trace."""

    process: str
    gpu: str
    what: str


Trace = list[Event]


class CheckFailed(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckFailed(fault)


def read_trace(environment: Environment) -> Trace:
    with Path(environment["STUB_CUDA_TRACE"]).open(errors="replace") as lines:
        return [Event(*line.rstrip().split(" ", 2)) for line in lines]


def between(trace: Trace, first: str, last: str) -> Trace:
    start = next((index for index, event in enumerate(trace) if event.what == first), len(trace))
    end = next((index for index in range(start + 1, len(trace)) if trace[index].what == last), 0)
    return trace[start:end]


def count(trace: Trace, pattern: str) -> int:
    return sum(map(bool, map(re.compile(pattern).match, (event.what for event in trace))))


def peak_memory(trace: Trace) -> int:
    """The most bytes of a GPU that one process held at once."""
    mallocs = (event.what.split() for event in trace if event.what.startswith("malloc"))
    return max((int(in_use) for _, _, in_use in mallocs), default=0)


def live_streams(trace: Trace) -> int:
    return count(trace, "stream used") - count(trace, "stream destroyed")


def check_kernels(trace: Trace) -> None:
    require(not count(trace, "launch .*float64"), "it computes in float64")
    plain = count(trace, "launch convolution plain")
    require(not plain, f"{plain} convolutions ran without tensor cores")


def gpu_by_process(trace: Trace) -> dict[str, str]:
    """The one GPU on which each process has opened a context. It fails if one opened two."""
    contexts: dict[str, dict[str, str]] = defaultdict(dict)
    for event in trace:
        if event.what.startswith("context"):
            contexts[event.process][event.gpu] = event.what.split()[1]
    for process, causes in contexts.items():
        opened = " and ".join(f"{gpu} (by {cause})" for gpu, cause in causes.items())
        require(len(causes) == 1, f"{opened} were both opened by {commands(trace).get(process)}")
    return {process: gpu for process, causes in contexts.items() for gpu in causes}


def commands(trace: Trace) -> dict[str, str]:
    """Each Python process's arguments."""
    starts = (event for event in trace if event.what.startswith("call process "))
    return {event.process: event.what.removeprefix("call process ") for event in starts}
