"""Refusing at the start what cannot fit in memory.

Linux grants almost any allocation and kills the process once it uses the pages, so a MemoryError
is no guard. Needs are held against the limit and not against what is free just now: a neighbour's
passing use must not stop a restart.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kifumill_core.config import Config
from kifumill_core.config.learning import LearnerSettings
from kifumill_core.config.play import SearchSettings
from kifumill_core.system.errors import KifumillError

WINDOW_POSITION_BYTES = 405
# Trees take memory only where they are touched. These are what they reach in self-play.
_GAME_BYTES, _NODE_BYTES, _DFPN_NODE_BYTES = 48_000, 640, 40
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
    """What to lower."""


class Limit(NamedTuple):
    """The bytes that may be used, and whose limit that is."""

    size: int
    holder: str


def window_need(settings: LearnerSettings, positions: int) -> Need:
    """The replay window with the held-out one beside it."""
    held_out = max(math.ceil(positions * settings.held_out), settings.validation_samples)
    size = (positions + held_out) * WINDOW_POSITION_BYTES
    return Need(size, f"a window of {positions:,} positions", "learner.max_window")


def play_needs(games: int, search: SearchSettings, cache_mb: int, copies: int = 1) -> list[Need]:
    """For `copies` workers or players, each with `games` games in play."""
    trees = copies * games * (_GAME_BYTES + (search.simulations + 1) * _NODE_BYTES)
    solvers = copies * games * search.dfpn_nodes * _DFPN_NODE_BYTES
    return [
        Need(
            trees,
            f"{copies * games:,} search trees of {search.simulations:,} simulations",
            "worker.games or search.simulations",
        ),
        Need(solvers, "the mate searches", "worker.games or search.dfpn_nodes"),
        Need(copies * cache_mb << 20, "the evaluation cache", "worker.cache_mb"),
    ]


def match_needs(players: Sequence[Config], games: int) -> list[Need]:
    """Each player has a tree for every game in play."""
    return [
        need
        for player in players
        for need in play_needs(games, player.search, player.worker.cache_mb)
    ]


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
