"""Positions that follow from stored ones, and the records that hold them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from generator.labelling.blocks import Labels, Roots
from kifumill_core.formats.teacher.huffman import encode_boards
from kifumill_core.formats.teacher.records import Moves, PositionFormat, Records
from kifumill_core.jit import kernel
from kifumill_core.records.values import MATE
from kifumill_core.shogi.board import BOARD, copy_board, oriented
from kifumill_core.shogi.board_state import new_board_state, set_state_after
from kifumill_core.shogi.moves import list_moves, new_move_list
from kifumill_core.shogi.packing import Boards
from kifumill_core.shogi.quiescence import find_leaves

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

_WHOLE_BOARD = np.dtype((np.void, BOARD.itemsize))  # NumPy would copy a BOARD field by field


class RootLeaves(NamedTuple):
    """What the quiescence search makes of n roots."""

    roots: Roots
    """Each one's leaf, which has no history. A root stays as it is where `plies` is 0."""
    plies: NDArray[np.int64]
    """(n,): from the root to the leaf."""
    mates: Indices
    """The roots that stay because their leaf is mated, and so is no position to learn from."""
    mate_scores: NDArray[np.int64]
    """In step with `mates`: for the root's side to move, as in YaneuraOu."""
    cut: int
    """How many of the searches reached a limit."""


class Children(NamedTuple):
    """m positions that are one move after a root, in the order of their roots."""

    parents: Indices
    boards: Boards
    can_move: Mask


def leaves_of(roots: Roots, wanted: Mask) -> RootLeaves:
    """A root that is not `wanted` stays."""
    found = find_leaves(roots.boards, wanted)
    boards, plies, mates = found.boards, found.plies, np.flatnonzero(found.ends_in_mate)
    mate_scores = np.sign(found.gains[mates]) * (MATE - plies[mates])
    boards.view(_WHOLE_BOARD)[mates], plies[mates] = roots.boards.view(_WHOLE_BOARD)[mates], 0
    history = np.where(plies, np.int32(0), roots.plies)
    starts = boards
    if len(played := np.flatnonzero(history)):
        starts = boards.view(_WHOLE_BOARD).copy().view(BOARD)
        starts.view(_WHOLE_BOARD)[played] = roots.starts.view(_WHOLE_BOARD)[played]
    numbers = (roots.move_numbers + plies).astype(np.int32)
    leaves = Roots(boards, starts, roots.codes, roots.firsts, history, numbers)
    return RootLeaves(leaves, plies, mates, mate_scores, int(np.count_nonzero(found.is_cut)))


def likely_children(boards: Boards, labels: Labels, share: float) -> Children:
    """Those of the moves that have more than `share` of their root's policy."""
    room = len(boards) * (int(1 / share) + 1)
    children = Children(np.empty(room, np.int64), np.empty(room, BOARD), np.empty(room, np.bool_))
    count = _play_likely_moves(boards, labels, share, children)
    return Children(children.parents[:count], children.boards[:count], children.can_move[:count])


@kernel
def _play_likely_moves(boards: Boards, labels: Labels, share: float, children: Children) -> int:
    child, replies, count = new_board_state(), new_move_list(), 0
    for root in range(len(boards)):
        for index in range(labels.counts[root]):
            if labels.policies[root, index] > share:
                move = oriented(labels.codes[root, index], boards[root].turn)
                set_state_after(boards[root], move, child)
                copy_board(child.board, children.boards[count])
                children.parents[count] = root
                children.can_move[count] = list_moves(child, replies) > 0
                count += 1
    return count


def advance_records(
    known: PositionFormat,
    records: Records,
    indices: Indices,
    boards: Boards,
    plies: NDArray[np.int64],
    moves: Moves,
) -> None:
    """Give the m records at `indices` the positions that they reach after so many `plies`.

    The winner stays the same, and a move number of 0 still says that there is none. `moves` are
    Apery codes, and the scores are left to the caller.
    """
    advanced = records.take(indices)
    advanced["position"] = encode_boards(known.codec, boards, np.ones(len(boards), np.bool_))
    advanced["move"] = known.encode_moves(moves)
    if known.has("ply"):
        numbers, largest = advanced["ply"], np.iinfo(known.layout["ply"]).max
        advanced["ply"] = np.minimum(numbers + plies, largest) * (numbers > 0)
    if known.result_is_for_mover:
        _, win, loss = known.result_codes
        results = advanced["result"]
        turns = (plies & 1 == 1) & ((results == win) | (results == loss))
        advanced["result"] = np.where(turns, win + loss - results, results)
    whole = np.dtype((np.void, known.record_bytes))
    records.view(whole)[indices] = advanced.view(whole)
