"""Depth-first proof-number search (df-pn; Nagai, 2002) for a long mate by continuous checks.

The *attacker* moves at the root and at every even depth. A position's `proof` estimates the work
left to prove a mate there, and is 0 once that is done. Its `disproof` does the same for an escape.

A mate is only ever concluded from mated positions, and a repetition counts as an escape, so the
search cannot claim a false mate. Its stack is in the `Solver`, so it can be run a few nodes at a
time. The result depends on the position and the limits alone.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kifumill_core.jit import inline, routine, signed
from kifumill_core.jit.primitives import prefetch
from kifumill_core.jit.records import Int16, Int32, Int64, Records, UInt16, record_dtype
from kifumill_core.shogi.attacks import between, bit
from kifumill_core.shogi.bitboard import count, lowest, without_lowest
from kifumill_core.shogi.board import (
    BOARD,
    Board,
    board_key,
    copy_board,
    new_board,
    origin_of,
    play,
)
from kifumill_core.shogi.board_state import (
    BoardState,
    attackers,
    new_board_state,
    set_state,
    set_state_after,
)
from kifumill_core.shogi.endings import Trail
from kifumill_core.shogi.leaves import MAX_MOVES
from kifumill_core.shogi.mate import list_checks
from kifumill_core.shogi.moves import MoveList, king_escapes, list_evasions, new_move_list
from kifumill_core.shogi.notation import DROP
from kifumill_core.shogi.pieces import OWN

SOLVING, MATE, NO_MATE, OUT_OF_NODES = range(4)
MOST_PLIES = 255
_SOLVED = 1 << 28
"""The `disproof` of a mate, and the `proof` of an escape."""
_ANY_DEPTH = 1 << 14
_MOST_BARRED = 64


class Entry(Protocol):
    """What is known of a position, whatever the moves that led to it."""

    key: Int64
    place: Int32
    proof: Int32
    disproof: Int32
    mate_plies: Int16  # it is mate within this many
    safe_plies: Int16  # it is no mate within this many


class Child(Protocol):
    """One move of a node on the path, with its proof and disproof numbers."""

    key: Int64
    proof: Int32
    disproof: Int32
    move: UInt16
    plies: Int16  # once it is solved, its `mate_plies` or its `safe_plies`
    repeats: Int16  # its escape relies on repeating the position at this depth


class Frame(Protocol):
    """A position on the path from the root. It is left once a number reaches its limit."""

    board: Annotated[Board, BOARD]
    key: Int64
    proof_limit: Int32
    disproof_limit: Int32
    first_child: Int32
    end_child: Int32
    chosen: Int32


class ProofSearch(Protocol):
    """The state of a search, which can be left and taken up again."""

    status: Int32
    entry_count: Int32
    depth: Int32
    plies: Int32
    nodes_left: Int64
    barred_count: Int32
    mate_plies: Int32  # with MATE: the longest that the mate which was found can take
    move: UInt16  # with MATE: its first move, in the attacker's view


class Solver(NamedTuple):
    """The memory of one search at a time. One thread owns it."""

    progress: Records[ProofSearch]
    frames: Records[Frame]
    children: Records[Child]
    entries: Records[Entry]  # from 1 on. There is room for every node, so none is ever replaced
    places: NDArray[np.int32]  # a hash table of the entries' numbers
    barred: NDArray[np.int64]  # keys of the positions that the game may not reach again


def new_solver(plies: int, nodes: int, zeros: Callable[[int, Any], Any] = np.zeros) -> Solver:
    """Room for searches within these limits. It takes up to 40 bytes a node.

    `zeros` makes each array from its length and its type.
    """

    def records(kind: type, size: int) -> Any:
        return zeros(size, record_dtype(kind))

    return Solver(
        records(ProofSearch, 1),
        records(Frame, plies + 1),
        records(Child, (plies + 1) * MAX_MOVES),
        records(Entry, nodes + 1),
        zeros(2 << nodes.bit_length(), np.int32),
        zeros(_MOST_BARRED, np.int64),
    )


@inline
def _place_of(solver: Solver, key: int) -> int:
    """Where `places` has the number of the position's entry, or the 0 that is to become it."""
    place = key & len(solver.places) - 1
    while solver.places[place] and solver.entries[solver.places[place]].key != key:
        place = place + 1 & len(solver.places) - 1
    return place


@inline
def _set(child: Child, proof: int, disproof: int, plies: int) -> None:
    child.proof, child.disproof, child.plies, child.repeats = proof, disproof, plies, _ANY_DEPTH


@inline
def _recall(solver: Solver, child: Child, depth: int) -> bool:
    """Fill in a child at `depth` from the path or the table. False if it is new."""
    progress, key = solver.progress[0], child.key
    for index in range(progress.barred_count):
        if solver.barred[index] == key:
            _set(child, _SOLVED, 0, _ANY_DEPTH)
            return True
    for earlier in range(depth - 4, -1, -2):
        if solver.frames[earlier].key == key:
            _set(child, _SOLVED, 0, _ANY_DEPTH)
            child.repeats = earlier
            return True
    number = solver.places[_place_of(solver, key)]
    if not number:
        return False
    entry, left = solver.entries[number], progress.plies - depth
    if entry.mate_plies <= left:
        _set(child, 0, _SOLVED, entry.mate_plies)
    elif entry.safe_plies >= left or left == 0:  # the frames end at the last ply
        _set(child, _SOLVED, 0, max(entry.safe_plies, left))
    else:
        _set(child, entry.proof, entry.disproof, 0)
    return True


@inline
def _proof_estimate(checked: BoardState) -> int:
    """The work to prove a check: 0 if it mates, and otherwise about its number of answers.

    Blocks count as one answer. A check that gives its piece away is seldom the way to mate.
    """
    checker = lowest(checked.checkers)
    escapes = king_escapes(checked)
    captors = attackers(checked, OWN, checker) & ~checked.pinned & ~bit(checked.king)
    if without_lowest(checked.checkers):
        return count(escapes)
    if not escapes and not captors:
        return list_evasions(checked, new_move_list(), 1) > 0
    given_away = bool(captors | escapes & checked.checkers)
    return count(escapes) + count(captors) + bool(between(checked.king, checker)) + 2 * given_away


@inline
def _add_children(solver: Solver, frame: Frame, moves: MoveList, n: int) -> None:
    """Make room for the moves, and start fetching their entries from memory."""
    after = new_board()
    for index in range(n):
        child = solver.children[frame.first_child + index]
        play(frame.board, moves[index], after)
        child.move, child.key = moves[index], board_key(after)
        prefetch(solver.places, child.key & len(solver.places) - 1)


@inline
def _expand_checks(solver: Solver, position: BoardState, depth: int) -> None:
    frame, after, checks = solver.frames[depth], new_board_state(), new_move_list()
    n = list_checks(position, checks)
    _add_children(solver, frame, checks, n)
    for index in range(frame.first_child, frame.first_child + n):
        child, frame.end_child = solver.children[index], index + 1
        if not _recall(solver, child, depth + 1):
            set_state_after(frame.board, child.move, after)
            estimate = _proof_estimate(after)
            if estimate == 0:
                _set(child, 0, _SOLVED, 0)
            elif depth + 3 > solver.progress[0].plies:
                _set(child, _SOLVED, 0, 0)
            else:
                _set(child, estimate, 1, 0)
        if child.proof == 0:
            return


@inline
def _expand_answers(solver: Solver, position: BoardState, depth: int) -> None:
    frame, answers = solver.frames[depth], new_move_list()
    n = list_evasions(position, answers, MAX_MOVES)
    _add_children(solver, frame, answers, n)
    for index in range(frame.first_child, frame.first_child + n):
        child, frame.end_child = solver.children[index], index + 1
        if not _recall(solver, child, depth + 1):
            _set(child, 1, 1, 0)
        if child.disproof == 0:
            return


@routine
def _expand(solver: Solver, depth: int, position: BoardState) -> None:
    """List the children of a frame, up to the first that decides it. `position` is scratch."""
    frame = solver.frames[depth]
    frame.key = board_key(frame.board)
    set_state(frame.board, position)
    if depth & 1:
        _expand_answers(solver, position, depth)
    else:
        _expand_checks(solver, position, depth)


@inline
def _enter(solver: Solver, depth: int, proof_limit: int, disproof_limit: int) -> None:
    """Spend a node on the frame at `depth`, whose board is set."""
    progress, frame = solver.progress[0], solver.frames[depth]
    progress.depth, progress.nodes_left = depth, progress.nodes_left - 1
    frame.proof_limit, frame.disproof_limit = proof_limit, disproof_limit
    frame.first_child = frame.end_child = solver.frames[depth - 1].end_child if depth else 0
    _expand(solver, depth, new_board_state())


@inline
def _choose(solver: Solver, frame: Frame, defending: bool) -> tuple[int, int, int]:
    """Choose the child that the mover should work on.

    Gives the least number for the mover's own aim, the second least, and the sum of the numbers for
    the other side's. One proof usually serves for all of the defender's drops, so only the largest
    of theirs is added.
    """
    least, second, total, drops = _SOLVED + 1, _SOLVED, 0, 0
    for index in range(frame.first_child, frame.end_child):
        child = solver.children[index]
        own = signed(child.disproof if defending else child.proof)
        other = signed(child.proof if defending else child.disproof)
        if own < least:
            least, second, frame.chosen = own, min(least, _SOLVED), index
        else:
            second = min(second, own)
        if defending and origin_of(child.move) > DROP:
            drops = max(drops, other)
        else:
            total += other
    return min(least, _SOLVED), second, min(total + drops, _SOLVED - 1) if least else _SOLVED


@inline
def _conclude(solver: Solver, frame: Frame, defending: bool, mate: bool) -> tuple[int, int]:
    """A solved frame's `plies` and `repeats`. One child decides if its mover wins, else all do."""
    if mate != defending:
        child = solver.children[frame.chosen]
        return min(child.plies + 1, _ANY_DEPTH), signed(child.repeats)
    plies, repeats = 0 if mate else _ANY_DEPTH, _ANY_DEPTH
    for index in range(frame.first_child, frame.end_child):
        child = solver.children[index]
        plies = max(plies, child.plies + 1) if mate else min(plies, child.plies + 1)
        repeats = min(repeats, signed(child.repeats))
    return plies, repeats


@inline
def _leave(solver: Solver, depth: int, proof: int, disproof: int) -> None:
    """Keep what the frame has learned, and hand it to its parent."""
    progress, frame = solver.progress[0], solver.frames[depth]
    place, plies, repeats = _place_of(solver, frame.key), 0, _ANY_DEPTH
    if not solver.places[place]:
        solver.places[place] = progress.entry_count = progress.entry_count + 1
        entry = solver.entries[progress.entry_count]
        entry.key, entry.place, entry.proof, entry.disproof = frame.key, place, 1, 1
        entry.mate_plies, entry.safe_plies = _ANY_DEPTH, -1
    entry = solver.entries[solver.places[place]]
    if proof and disproof:
        entry.proof, entry.disproof = proof, disproof
    else:
        plies, repeats = _conclude(solver, frame, bool(depth & 1), proof == 0)
        if proof == 0:
            entry.mate_plies = min(entry.mate_plies, plies)
        elif repeats >= depth:  # otherwise it escapes on this path only
            entry.safe_plies = max(entry.safe_plies, plies)
    if depth:
        child = solver.children[solver.frames[depth - 1].chosen]
        _set(child, proof, disproof, plies)
        child.repeats, progress.depth = repeats if repeats < depth else _ANY_DEPTH, depth - 1
    elif proof == 0:
        progress.status, progress.mate_plies = MATE, plies
        progress.move = solver.children[frame.chosen].move
    else:
        progress.status = NO_MATE if disproof == 0 else OUT_OF_NODES


@routine
def _bar_repetitions(solver: Solver, trail: Trail, ply: int) -> bool:
    """A position that has occurred three times would end the game. False if they are too many."""
    progress = solver.progress[0]
    progress.barred_count = 0
    for latest in range(8, ply + 1):
        occurrences = 1
        for earlier in range(latest - 4, -1, -2):
            occurrences += trail[earlier].key == trail[latest].key
        if occurrences == 3:
            if progress.barred_count == _MOST_BARRED:
                return False
            solver.barred[progress.barred_count] = trail[latest].key
            progress.barred_count += 1
    return True


@routine
def start_solving(
    solver: Solver, board: Board, trail: Trail, ply: int, plies: int, nodes: int
) -> None:
    """Begin to look for a mate within `plies`, at a cost of at most `nodes`. Both are above 0.

    `trail[: ply + 1]` is the game so far. The limits must be within those of `new_solver`.
    """
    progress = solver.progress[0]
    for number in range(1, progress.entry_count + 1):
        solver.places[solver.entries[number].place] = 0
    progress.entry_count = 0
    progress.plies, progress.nodes_left = plies - 1 | 1, nodes
    progress.status = SOLVING if _bar_repetitions(solver, trail, ply) else OUT_OF_NODES
    copy_board(board, solver.frames[0].board)
    _enter(solver, 0, _SOLVED, _SOLVED)


@routine
def go_on_solving(solver: Solver, nodes: int) -> int:
    """Search for up to `nodes` more. Gives the status, which is SOLVING if there is more to do."""
    progress = solver.progress[0]
    while progress.status == SOLVING:
        depth = signed(progress.depth)
        frame, defending = solver.frames[depth], bool(depth & 1)
        least, second, total = _choose(solver, frame, defending)
        proof, disproof = (total, least) if defending else (least, total)
        if least == _SOLVED:  # every move fails
            proof, disproof = (0, _SOLVED) if defending else (_SOLVED, 0)
        if proof >= frame.proof_limit or disproof >= frame.disproof_limit:
            _leave(solver, depth, proof, disproof)
        elif progress.nodes_left == 0:
            progress.status = OUT_OF_NODES
        elif nodes == 0:
            break
        else:
            nodes -= 1
            child = solver.children[frame.chosen]
            play(frame.board, child.move, solver.frames[depth + 1].board)
            if defending:  # staying past the second best saves many switches to and fro
                rest = frame.proof_limit - proof + child.proof
                _enter(solver, depth + 1, rest, min(frame.disproof_limit, 2 * second + 1))
            else:
                rest = frame.disproof_limit - disproof + child.disproof
                _enter(solver, depth + 1, min(frame.proof_limit, second + 1), rest)
    return progress.status


@routine
def follow_proof(solver: Solver, board: Board, line: MoveList) -> int:
    """After a MATE, write the moves that mate from one of the attacker's positions in the proof.

    The defender holds out as long as it can. Each move is in its mover's view. Gives their number,
    or 0 for a position that the proof lacks.
    """
    progress, position = solver.progress[0], new_board_state()
    number = solver.places[_place_of(solver, board_key(board))]
    if not number or solver.entries[number].mate_plies > MOST_PLIES:
        return 0
    depth, left = 0, signed(solver.entries[number].mate_plies)
    copy_board(board, solver.frames[0].board)
    while left:
        progress.plies = depth + left  # so that only a shorter mate counts, and no line loops
        frame, best = solver.frames[depth], -1
        frame.first_child = frame.end_child = 0
        _expand(solver, depth, position)
        for index in range(frame.end_child):
            child = solver.children[index]
            if child.proof == 0 and child.plies > best:
                line[depth], best = child.move, signed(child.plies)
        if best < 0:
            return 0
        play(frame.board, line[depth], solver.frames[depth + 1].board)
        depth, left = depth + 1, best
    return depth
