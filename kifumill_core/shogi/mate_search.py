"""The df-pn search of `dfpn`, for Python callers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kifumill_core.jit import kernel
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.dfpn import (
    MOST_PLIES,
    SOLVING,
    Solver,
    follow_proof,
    go_on_solving,
    new_solver,
    start_solving,
)
from kifumill_core.shogi.packing import Boards
from kifumill_core.system.errors import KifumillError

MOST_NODES = 100_000_000
_SLICE = 10_000  # nodes between two looks at `go_on`: about 10 ms


@kernel
def _start(solver: Solver, boards: Boards, trail: Any, plies: int, nodes: int) -> None:
    start_solving(solver, boards[0], trail, len(trail) - 1, plies, nodes)


@kernel
def _go_on(solver: Solver, nodes: int) -> int:
    return go_on_solving(solver, nodes)


@kernel
def _line(solver: Solver, boards: Boards, line: Any) -> int:
    length = follow_proof(solver, boards[0], line)
    for ply in range(length):
        line[ply] = oriented(line[ply], boards[0].turn ^ ply & 1)
    return length


def check_limits(plies: int, nodes: int) -> None:
    """Refuse a depth or a node budget that the mate search cannot take."""
    if not 1 <= plies <= MOST_PLIES:
        raise KifumillError(f"mate search covers 1 to {MOST_PLIES} plies, not {plies}")
    if not 1 <= nodes <= MOST_NODES:
        raise KifumillError(f"mate search takes 1 to {MOST_NODES:,} nodes, not {nodes}")


class MateSearch:
    """Looks for mates within `plies`, spending up to `nodes` on each. One thread uses it.

    `boards` and `trail` below are those of a `Position`.
    """

    def __init__(self, plies: int, nodes: int) -> None:
        check_limits(plies, nodes)
        self._plies, self._nodes = int(plies), int(nodes)
        self._solver = new_solver(self._plies, self._nodes)

    @property
    def nodes_used(self) -> int:
        """By the latest search."""
        progress: Any = self._solver.progress[0]
        return self._nodes - int(progress["nodes_left"])

    def solve(self, boards: Boards, trail: Any, go_on: Callable[[], bool] = lambda: True) -> int:
        """`dfpn.MATE`, `NO_MATE` or `OUT_OF_NODES`. It is `SOLVING` if `go_on` turned false."""
        _start(self._solver, boards, trail, self._plies, self._nodes)
        while (status := _go_on(self._solver, _SLICE)) == SOLVING and go_on():
            pass
        return status

    def line(self, boards: Boards) -> list[int]:
        """After a `MATE`: the move codes to mate, from the root or a later position of its proof.

        It is empty for a position that is not the attacker's in that proof.
        """
        line = np.zeros(self._plies, np.uint16)
        return line[: _line(self._solver, boards, line)].tolist()
