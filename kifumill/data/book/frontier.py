"""Which positions to search next: the ends of the lines that matter most to best play.

A line's *cost* is what its moves give away against the best ones, plus a toll for each ply. The
cheapest lines grow first. So the main line is the deepest, and a side line is the shallower the
worse it looks. This is Lincke's drop-out expansion.
"""

import numpy as np
from numpy.typing import NDArray

from kifumill.data.book.graph import LEAF, UNSCORED, BookGraph, Indices, Move
from kifumill.data.book.minimax import Scores, Solution, back_up, score_of
from kifumill_core.formats.scores import CERTAIN
from kifumill_core.jit import inline, kernel, signed

PLY_TOLL = 5
"""In centipawns. A move that is worse by 50 is followed ten plies less far."""
LEAD_PER_TOLL = 20
"""The toll rises by one for each so many centipawns of either side's lead."""
_OUT_OF_REACH = np.iinfo(np.int32).max
_SPARE_LINES = 4
"""Lines that are looked at for each position wanted, since several may end in the same one."""

Costs = NDArray[np.int32]


@inline
def _cost_of(move: Move, scores: Scores) -> int:
    """A move that has no score yet may be the best."""
    score = score_of(move, scores)
    if score == UNSCORED:
        return PLY_TOLL
    return signed(scores[move.parent]) - score + PLY_TOLL + abs(score) // LEAD_PER_TOLL


@kernel
def _spread_costs(solution: Solution, costs: Costs, leaf_costs: Costs, passed_on: Costs) -> None:
    """Lower each entry's and each leaf's cost to that of its cheapest line. Mates are left out.

    `passed_on` has the cost that each entry last gave to its moves, and comes as out of reach.
    """
    links, changed = solution.links, True
    while changed:
        changed = False
        for place in range(len(costs) - 1, -1, -1):
            entry = solution.order[place]
            if costs[entry] == passed_on[entry]:
                continue
            passed_on[entry] = costs[entry]
            for index in range(links.firsts[entry], links.ends[entry]):
                move = links.moves[index]
                cost = signed(costs[entry]) + _cost_of(move, solution.scores)
                if move.child >= 0 and cost < costs[move.child]:
                    costs[move.child], changed = cost, True
                is_decided = move.score != UNSCORED and abs(move.score) >= CERTAIN
                if move.child == LEAF and not is_decided and cost < leaf_costs[index]:
                    leaf_costs[index] = cost


def choose_next(graph: BookGraph, roots: Indices, most: int) -> Indices:
    """Up to `most` entries to search, which are added if they are new, and are open no longer."""
    graph.link()
    size = len(graph.entries)
    costs = np.full(size + len(graph.moves), _OUT_OF_REACH, np.int32)
    passed_on = costs[:size].copy()
    costs[roots] = 0
    _spread_costs(back_up(graph.entries, graph.moves), costs[:size], costs[size:], passed_on)
    costs[:size][~graph.entries["is_open"]] = _OUT_OF_REACH
    ends = _cheapest(costs, _SPARE_LINES * most)

    is_leaf = ends >= size
    entries = graph.entries[np.where(is_leaf, 0, ends)]
    boards, plies = entries["board"].copy(), entries["ply"].copy()
    boards[is_leaf], plies[is_leaf] = graph.after(ends[is_leaf] - size)
    _, firsts = np.unique(boards.view(f"V{boards.itemsize}"), return_index=True)
    chosen = np.sort(firsts)[:most]
    found = graph.add_entries(boards[chosen], plies[chosen])
    graph.entries["is_open"][found] = False
    return found


def _cheapest(costs: Costs, most: int) -> Indices:
    """The cheapest first, and of equals the oldest."""
    limit = np.partition(costs, most)[most] if most < len(costs) else _OUT_OF_REACH
    found = np.flatnonzero(costs <= min(limit, _OUT_OF_REACH - 1))
    return found[np.argsort(costs[found], kind="stable")[:most]]
