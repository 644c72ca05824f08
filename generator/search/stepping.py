"""The kernels that Python calls: seat a game, and run seats until each needs the network."""

from typing import Any

import numpy as np
from numba.core import types

from generator.search.cache import Cache
from generator.search.simulation import (
    absorb,
    count_evaluation,
    descend,
    examine,
    proof_of,
    recall_leaf,
)
from generator.search.tree import (
    MOVE_ROOM,
    OPEN,
    ROOT,
    SEEN_BUCKETS,
    WON,
    Rules,
    Tree,
    back_up,
    proven_value,
    tree_at,
)
from generator.search.turns import (
    clear_tree,
    make_move,
    note_position,
    plan_search,
    play_searched_move,
    play_winning_move,
)
from kifumill_core.jit import inline, kernel
from kifumill_core.jit.primitives import stack_array
from kifumill_core.shogi.board import copy_board, oriented
from kifumill_core.shogi.board_state import BoardState, new_board_state
from kifumill_core.shogi.encoding import write_leaf
from kifumill_core.shogi.endings import PLAYING, RESIGNED
from kifumill_core.shogi.history import write_history
from kifumill_core.shogi.leaves import HISTORY_PLIES, Leaves
from kifumill_core.shogi.mate import find_mate

# A seat's phases. In the last two it waits for Python.
EMPTY, NEW_MOVE, SEARCHING, EVALUATING, MOVED, OVER = range(6)
_new_scratch = stack_array(types.float32, MOVE_ROOM)


@kernel
def seat_game(forest: Tree, index: int, start: Any, codes: Any) -> None:
    """Replay legal moves from the board in `start`."""
    tree = tree_at(forest, index)
    board = tree.nodes[ROOT].board
    copy_board(start[0], board)
    tree.seat.phase, tree.seat.ply, tree.seat.policy_entries = NEW_MOVE, 0, 0
    for bucket in range(SEEN_BUCKETS):
        tree.seat.seen[bucket] = 0
    for age in range(HISTORY_PLIES):
        tree.nodes[ROOT].history[age] = 0
    note_position(tree)
    for ply in range(len(codes)):
        make_move(tree, oriented(codes[ply], board.turn))


@inline
def _count_move(tree: Tree, rules: Rules) -> int:
    """Gives the phase that follows."""
    tree.seat.moves_played += 1
    no_room = tree.seat.policy_entries > len(tree.policy_codes) - MOVE_ROOM
    return MOVED if rules.single_moves or no_room else NEW_MOVE


@inline
def _run(
    tree: Tree, rules: Rules, exploration: Any, cache: Cache, model: int, position: BoardState
) -> None:
    """Search and play on, until the phase is EVALUATING (with the leaf in `position`) or later."""
    seat, root, scratch = tree.seat, tree.nodes[ROOT], _new_scratch()
    while seat.phase < EVALUATING:
        if seat.phase == NEW_MOVE:
            leaf, seat.phase = clear_tree(tree), SEARCHING
        elif root.visits > seat.budget or root.proof != OPEN:
            played = play_searched_move(tree, rules, model, scratch)
            seat.phase, seat.verdict = _count_move(tree, rules) if played else OVER, RESIGNED
            continue
        else:
            leaf = descend(tree, rules, exploration, scratch)
            if leaf.proof != OPEN:
                back_up(tree, leaf, proven_value(leaf.proof))
                continue

        at_root = leaf.depth == 0
        verdict = examine(tree, leaf, position, rules, cache, model)
        if verdict != PLAYING:
            if at_root:
                seat.phase, seat.verdict = OVER, verdict
            else:
                leaf.proof = proof_of(verdict)
                back_up(tree, leaf, proven_value(leaf.proof))
            continue

        # Only a position with no mate at the leaves' depth is ever evaluated, and so cached.
        cached = recall_leaf(tree, leaf, cache)
        plies = (
            max(rules.root_mate_plies, rules.leaf_mate_plies) if at_root else rules.leaf_mate_plies
        )
        plies = min(plies, rules.max_plies - seat.ply - leaf.depth)
        mate = find_mate(position, plies) if at_root or not cached else 0
        if mate and at_root:
            play_winning_move(tree, mate, model)
            seat.phase = _count_move(tree, rules)
        elif mate:
            leaf.proof = WON
            back_up(tree, leaf, 1.0)
        else:
            if at_root:
                plan_search(tree, rules)
            if cached:
                count_evaluation(tree, leaf, rules)
            else:
                seat.phase = EVALUATING


@kernel
def step_seats(
    forest: Tree,
    settings: Any,
    exploration: Any,
    cache: Cache,
    leaves: Leaves,
    model: int,
    first_row_of_model: int,
    first: int,
    end: int,
    rows: int,
) -> tuple[int, int]:
    """Give seats `first` to `end` their answers from `leaves`, and write their next leaves there.

    Stops at a seat that needs Python. Gives that seat, or `end`, and the rows written so far.
    `model` is a `model_tag`. Rows before `first_row_of_model` were answered by another.
    """
    rules, position = settings[0], new_board_state()
    for index in range(first, end):
        tree = tree_at(forest, index)
        seat = tree.seat
        if seat.phase == EMPTY:
            continue
        if seat.phase == EVALUATING:
            leaf = tree.nodes[seat.node_count - 1]
            current = seat.row >= first_row_of_model and seat.asked_model == model
            absorb(tree, leaf, leaves, cache, current)
            count_evaluation(tree, leaf, rules)
            seat.phase = SEARCHING
        _run(tree, rules, exploration, cache, model, position)
        if seat.phase != EVALUATING:
            return index, rows
        leaf = tree.nodes[seat.node_count - 1]
        seat.row, seat.row_offset, seat.asked_model = rows, leaves.offsets[rows], model
        write_leaf(
            position, tree.moves[np.uint32(leaf.first_move) :], leaf.move_count, leaves, rows
        )
        write_history(leaf.history, leaves.features[rows])
        rows += 1
    return end, rows
