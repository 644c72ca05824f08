"""Quiescence leaves: the position that is left once the captures that pay have been played out.

The search is alpha-beta on material alone, so it needs no evaluation file.

- A side may stop, or capture. It promotes where it may, and tries only the captures that win
  material in the exchange on their square. It stops unless one of those is strictly better.
- A side in check tries every legal move. Within the first `STRICT_PLIES` it may not stop, and is
  mated if it has no move.
- Later checks cost most of the time and seldom matter, so there it may stop. If the best line then
  ends in check, the search is done again, and is strict as far as that line went.

Relabelled files are skipped as finished by their options alone, so a change to these rules or to
the worth of a piece makes new files differ from old ones.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import inline, kernel, signed
from kifumill_core.jit.records import Int64, Records, record_dtype
from kifumill_core.jit.rows import RECORD_ROOM, record_at
from kifumill_core.shogi.board import BOARD, Board, copy_board
from kifumill_core.shogi.board_state import BoardState, new_board_state, set_state, set_state_after
from kifumill_core.shogi.captures import (
    MAY_CHECK,
    Candidates,
    add_captures,
    add_evasions,
    gain_of,
    is_winning_capture,
    mark_checks,
    move_of,
)
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.packing import Boards

MOST_NODES = 4096
"""Positions that may be visited for one leaf."""
MOST_PLIES = 32
STRICT_PLIES = 2
MATE_GAIN = 1 << 20
"""What a mate gains, less the plies until it."""


class QuietLeaves(NamedTuple):
    """In step with the n positions that were searched."""

    boards: Boards
    """(n,): each leaf, facing its own side to move."""
    plies: NDArray[np.int64]
    """(n,): the moves that lead to it. 0 if the position is its own leaf."""
    gains: NDArray[np.int64]
    """(n,): what those moves win for the side that was to move, with a pawn worth 90."""
    is_cut: NDArray[np.bool_]
    """(n,): whether the search reached a limit. Its leaf is then that of the best first move which
    it had finished, or else the position itself."""

    @property
    def ends_in_mate(self) -> NDArray[np.bool_]:
        """(n,): whether the leaf is a mate that the loser cannot avoid."""
        return np.abs(self.gains) >= MATE_GAIN - MOST_PLIES


class _Frame(Protocol):
    """One position of the line that is being searched. Gains are for its side to move."""

    lead: Int64  # gained since the root
    alpha: Int64
    beta: Int64
    first: Int64  # its untried candidates are those from `first` to `end`
    end: Int64
    leaf_ply: Int64  # of the leaf that `alpha` comes from


_FRAME = record_dtype(_Frame)


class _Stack(NamedTuple):
    """By ply, as compiled code may not recurse."""

    frames: Records[_Frame]
    states: NDArray[np.uint8]  # the bytes of a `BoardState` for each
    leaves: Boards
    candidates: Candidates


def find_leaves(
    boards: Boards, wanted: NDArray[np.bool_], most_nodes: int = MOST_NODES
) -> QuietLeaves:
    """Of n possible positions, which face their side to move. One not `wanted` is its own leaf."""
    count, depth = len(boards), MOST_PLIES + 1
    plies, gains = np.empty((2, count), np.int64)
    found = QuietLeaves(np.empty(count, BOARD), plies, gains, np.empty(count, np.bool_))
    candidates = np.empty(depth * MAX_MOVES, np.int64)
    states = np.empty(depth * RECORD_ROOM, np.uint8)
    stack = _Stack(np.empty(depth, _FRAME), states, np.empty(depth, BOARD), candidates)
    _search_all(boards, wanted, most_nodes, stack, found)
    return found


@inline
def _enter(position: BoardState, ply: int, strict_plies: int, stack: _Stack) -> None:
    """Begin on a position whose frame has its lead, its window and its `first`."""
    frame = stack.frames[np.uint64(ply)]
    must_move = bool(position.checkers) & (ply <= strict_plies)
    without_a_move = ply - MATE_GAIN if must_move else frame.lead
    frame.alpha, frame.leaf_ply = max(frame.alpha, without_a_move), ply
    copy_board(position.board, stack.leaves[np.uint64(ply)])
    # The opponent refutes a move that gains too little just by stopping, unless it is in check.
    least = 0 if ply < strict_plies else frame.alpha - frame.lead + 1
    if frame.alpha >= frame.beta:
        frame.end = frame.first
    elif position.checkers:
        frame.end = add_evasions(position, least, stack.candidates, frame.first)
    else:
        frame.end = add_captures(position, least, stack.candidates, frame.first)
    if ply < strict_plies:
        mark_checks(position, stack.candidates, frame.first, frame.end)


@inline
def _next_candidate(position: BoardState, frame: _Frame, candidates: Candidates) -> int:
    """Takes the most promising one off the list. 0 if none is left that could matter."""
    while (frame.first < frame.end) & (frame.alpha < frame.beta):
        best = candidates[np.uint64(frame.first)]
        frame.first += 1
        for index in range(frame.first, frame.end):
            other = candidates[np.uint64(index)]
            candidates[np.uint64(index)], best = min(best, other), max(best, other)
        could_matter = (frame.lead + gain_of(best) > frame.alpha) | (best & MAY_CHECK != 0)
        if could_matter and (position.checkers or is_winning_capture(position, move_of(best))):
            return signed(best)
    return 0


@inline
def _descend(position: BoardState, candidate: int, ply: int, stack: _Stack) -> None:
    """Play a candidate of the position at `ply`."""
    frame, child = stack.frames[np.uint64(ply)], stack.frames[np.uint64(ply + 1)]
    child.lead, child.first = -frame.lead - gain_of(candidate), frame.end
    child.alpha, child.beta = -frame.beta, -frame.alpha
    set_state_after(position.board, move_of(candidate), record_at(position, stack.states, ply + 1))


@inline
def _back_up(ply: int, stack: _Stack) -> None:
    """Give the position at `ply` the result of the move that it has just tried."""
    frame, child = stack.frames[np.uint64(ply)], stack.frames[np.uint64(ply + 1)]
    if -child.alpha > frame.alpha:
        frame.alpha, frame.leaf_ply = -child.alpha, child.leaf_ply
        copy_board(stack.leaves[np.uint64(ply + 1)], stack.leaves[np.uint64(ply)])


@inline
def _search(root: Board, strict_plies: int, nodes: int, stack: _Stack) -> int:
    """Leaves its result in the first frame and the first leaf.

    Gives how many of its `nodes` are left, or -1 if it reached a limit.
    """
    ply, frame = 0, stack.frames[0]
    frame.lead, frame.alpha, frame.beta, frame.first = 0, -2 * MATE_GAIN, 2 * MATE_GAIN, 0
    first = record_at(new_board_state(), stack.states, ply)
    set_state(root, first)
    while nodes:
        nodes -= 1
        _enter(record_at(first, stack.states, ply), ply, strict_plies, stack)
        while True:
            position = record_at(first, stack.states, ply)
            candidate = _next_candidate(position, stack.frames[np.uint64(ply)], stack.candidates)
            if candidate:
                break
            if ply == 0:
                return nodes
            ply -= 1
            _back_up(ply, stack)
        if ply == MOST_PLIES:
            break
        _descend(position, candidate, ply, stack)
        ply += 1
    return -1


@inline
def _find_leaf(root: Board, nodes: int, stack: _Stack) -> bool:
    """As `_search`, until the leaf is no stop in check. False if it reached a limit."""
    leaf, strict_plies = new_board_state(), STRICT_PLIES
    while True:
        nodes = _search(root, strict_plies, nodes, stack)
        if nodes < 0 or stack.frames[0].leaf_ply <= strict_plies:
            return nodes >= 0
        set_state(stack.leaves[0], leaf)
        if not leaf.checkers:
            return True
        strict_plies = stack.frames[0].leaf_ply


@kernel
def _search_all(
    boards: Boards, wanted: NDArray[np.bool_], most_nodes: int, stack: _Stack, found: QuietLeaves
) -> None:
    root = stack.frames[0]
    for index in range(len(boards)):
        found.is_cut[index] = wanted[index] and not _find_leaf(boards[index], most_nodes, stack)
        # If the search was cut, an evasion that it has not tried may escape a mate.
        if wanted[index] and not (found.is_cut[index] and root.alpha <= MOST_PLIES - MATE_GAIN):
            found.plies[index], found.gains[index] = root.leaf_ply, root.alpha
            copy_board(stack.leaves[0], found.boards[index])
        else:
            found.plies[index] = found.gains[index] = 0
            copy_board(boards[index], found.boards[index])
