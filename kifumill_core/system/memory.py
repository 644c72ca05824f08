"""Refusing at the start what cannot fit in memory.

Linux grants almost any allocation and kills the process once it uses the pages, so a MemoryError
is no guard. Needs are held against the limit and not against what is free just now: a neighbour's
passing use must not stop a restart.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kifumill_core.system.errors import KifumillError

_PROCESS_BYTES = 150 << 20
"""Python, the kernels and the libraries, before any network."""
_CGROUP_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller: version 2 names none."""


class Need(NamedTuple):
    """Memory for one purpose."""

    size: int
    """In bytes."""
    purpose: str
    settings: str
    """The settings to lower, if it is too much."""


class Limit(NamedTuple):
    """The bytes that may be used, and whose limit that is."""

    size: int
    holder: str


def require_memory(needs: Sequence[Need], processes: int = 1) -> None:
    """Raise KifumillError if `needs`, beside that many Python processes, cannot fit."""
    total, limit = sum(need.size for need in needs) + processes * _PROCESS_BYTES, memory_limit()
    if needs and total > limit.size:
        most = max(needs)
        raise KifumillError(
            f"this needs {_gigabytes(total)} of memory, {_gigabytes(most.size)} of it for "
            f"{most.purpose}, but {limit.holder} has {_gigabytes(limit.size)}: "
            f"lower {most.settings}"
        )


def memory_limit(root: Path = Path("/")) -> Limit:
    """The tightest of the machine's, the Slurm job's and those of this process's control groups."""
    machine = Limit(psutil.virtual_memory().total, "this machine")
    return min([machine, *_slurm_limits(), *_cgroup_limits(root)], key=lambda each: each.size)


def _slurm_limits() -> Iterator[Limit]:
    """Some sites enforce --mem by polling, which no control group shows. 0 means a whole node."""

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    by_cores = number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    if megabytes := number("SLURM_MEM_PER_NODE") or by_cores:
        yield Limit(megabytes << 20, "the Slurm job (--mem)")


def _cgroup_limits(root: Path) -> Iterator[Limit]:
    """A limit on any group above ours binds us too. In a container, ours is the topmost."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controller, group = line.split(":", 2)
            if controller not in _CGROUP_LIMITS:
                continue
            ours = Path(group.lstrip("/"))
            for level in (ours, *ours.parents):
                path = root / "sys/fs/cgroup" / controller / level / _CGROUP_LIMITS[controller]
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield Limit(int(path.read_text()), "the job or container (its cgroup)")


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
