"""Backing a book's scores up, so that each move has the score of best play after it.

A line that never leaves the book is a draw, or a loss for a side that gives check all along. No
line of shogi is known in which both sides do.

Every score starts as a draw and is worked out again from its moves until none changes. A score
then moves away from the draw only as far as one side can force it to, which is exact for plain
cycles. A *checker*, an entry with a check that stays in the book, starts each of these passes as
lost instead. It rises only by the lines in which its side stops checking.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill.data.book.graph import UNPLAYABLE, UNSCORED, Entries, Move, Moves
from kifumill_core.jit import inline, kernel, signed
from kifumill_core.records.values import MATE

ENDLESS = 999
"""The length of a line that stays in the book for ever."""
_LOST = -int(MATE)

Scores = NDArray[np.int16]
Order = NDArray[np.int32]


class Links(NamedTuple):
    """What the passes over a book read of it. The first three are fields of its n entries."""

    firsts: NDArray[np.int32]
    ends: NDArray[np.int32]
    in_check: NDArray[np.bool_]
    moves: Moves


class Solution(NamedTuple):
    """A book's scores under best play."""

    links: Links
    order: Order
    """(n,): the entries, each after all that it leads to, as far as cycles allow."""
    scores: Scores
    """(n,): for the side to move. UNSCORED for an entry from which no score can be reached."""


@inline
def has_scored_child(move: Move, scores: Scores) -> bool:
    """Whether the move's score comes from the entry that it leads to."""
    return move.child >= 0 and scores[move.child] != UNSCORED


@inline
def score_of(move: Move, scores: Scores) -> int:
    """For the side that plays the move, or UNSCORED."""
    if has_scored_child(move, scores):
        return -signed(scores[move.child])
    return UNSCORED if move.child == UNPLAYABLE else signed(move.score)


@inline
def _best_score(links: Links, entry: int, scores: Scores) -> int:
    best = UNSCORED
    for index in range(links.firsts[entry], links.ends[entry]):
        best = max(best, score_of(links.moves[index], scores))
    return best


@inline
def _is_check(links: Links, move: Move, scores: Scores) -> bool:
    return has_scored_child(move, scores) and links.in_check[move.child]


@kernel
def _sort(links: Links, order: Order, cursors: Order, path: Order) -> None:
    """Fill `order` by a depth-first walk. `cursors` comes as -1, and `path` is scratch."""
    done = 0
    for start in range(len(order)):
        if cursors[start] >= 0:
            continue
        depth, path[0], cursors[start] = 0, start, links.firsts[start]
        while depth >= 0:
            entry = path[depth]
            if cursors[entry] == links.ends[entry]:
                order[done] = entry
                done, depth = done + 1, depth - 1
                continue
            child = links.moves[cursors[entry]].child
            cursors[entry] += 1
            if child >= 0 and cursors[child] < 0:
                depth += 1
                path[depth], cursors[child] = child, links.firsts[child]


@kernel
def _start_as_draws(links: Links, order: Order, scores: Scores, checks: NDArray[np.bool_]) -> None:
    """Give 0 to each entry from which a score can be reached, and mark the checkers."""
    changed = True
    while changed:
        changed = False
        for entry in order:
            if scores[entry] == UNSCORED and _best_score(links, entry, scores) != UNSCORED:
                scores[entry], changed = 0, True
    for index in range(len(links.moves)):
        if _is_check(links, links.moves[index], scores):
            checks[links.moves[index].parent] = True


@kernel
def _pass_up(links: Links, order: Order, scores: Scores) -> bool:
    """Score these entries from their moves. Gives whether any changed."""
    changed = False
    for entry in order:
        best = _best_score(links, entry, scores)
        changed |= best != scores[entry]
        scores[entry] = best
    return changed


@kernel
def _raise_checkers(links: Links, checkers: Order, scores: Scores, trial: Scores) -> None:
    """`trial` comes as `scores`, but with the checkers lost. They rise as far as they can."""
    changed = True
    while changed:
        changed = False
        for entry in checkers:
            for index in range(links.firsts[entry], links.ends[entry]):
                move = links.moves[index]
                if _is_check(links, move, scores):
                    score = -_best_score(links, move.child, trial)
                else:
                    score = score_of(move, scores)
                if score > trial[entry]:
                    trial[entry], changed = score, True


def back_up(entries: Entries, moves: Moves) -> Solution:
    """Solve a book whose moves are linked. Their own scores must be within a mate's."""
    links = Links(entries["first"].copy(), entries["end"].copy(), entries["in_check"].copy(), moves)
    size = len(entries)
    order, scores = np.empty(size, np.int32), np.full(size, UNSCORED, np.int16)
    _sort(links, order, np.full(size, -1, np.int32), np.empty(size, np.int32))
    checks = np.zeros(size, np.bool_)
    _start_as_draws(links, order, scores, checks)
    checkers, others = order[checks[order]], order[~checks[order]]
    while True:
        changed = _pass_up(links, others, scores)
        trial = np.where(checks, np.int16(_LOST), scores)
        _raise_checkers(links, checkers, scores, trial)
        if not changed and np.array_equal(trial, scores):
            return Solution(links, order, scores)
        scores = trial


@kernel
def _measure(solution: Solution, lengths: Scores, best_moves: Order) -> None:
    links, scores, changed = solution.links, solution.scores, True
    while changed:
        changed = False
        for entry in solution.order:
            shortest, longest = ENDLESS + 1, 0
            for index in range(links.firsts[entry], links.ends[entry]):
                move = links.moves[index]
                if score_of(move, scores) == scores[entry] != UNSCORED:
                    length = signed(lengths[move.child]) if has_scored_child(move, scores) else 0
                    if length < shortest:
                        shortest, best_moves[entry] = length, index
                    longest = max(longest, length)
            length = 1 + (longest if scores[entry] < 0 else shortest)
            if length < lengths[entry]:
                lengths[entry], changed = length, True


def best_lines(solution: Solution) -> tuple[Scores, Order]:
    """For each scored entry: the plies until best play leaves the book, and its best move's index.

    The side that is behind holds out. Of moves with the same score, the best has the shortest line,
    because another may only go round in a circle and come back to collect that score.
    """
    lengths = np.full(len(solution.scores), ENDLESS, np.int16)
    best_moves = np.zeros(len(solution.scores), np.int32)
    _measure(solution, lengths, best_moves)
    return lengths, best_moves
