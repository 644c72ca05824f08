"""Runs a slot's search from one network evaluation to the next.

A client's kernel calls `take_answer`, `run_search` and `ask_network` for each slot of a group.
`step_searches` is that kernel for the clients that need nothing compiled between two searches.
"""

import numpy as np
from numba.core import types

from generator.search import gumbel
from generator.search.cache import Cache
from generator.search.result import conclude, conclude_with_win
from generator.search.settings import SettingsRecord
from generator.search.simulation import (
    absorb,
    count_evaluation,
    descend,
    examine,
    proof_of,
    recall_leaf,
)
from generator.search.tree import (
    DONE,
    EVALUATING,
    IDLE,
    MOVE_ROOM,
    OPEN,
    ROOT,
    SEARCHING,
    STARTED,
    WON,
    Floats,
    Node,
    Tree,
    Trees,
    back_up,
    proven_value,
    start_node,
    tree_at,
)
from kifumill_core.jit import inline, kernel, routine
from kifumill_core.jit.primitives import stack_array
from kifumill_core.jit.records import Records
from kifumill_core.shogi.board_state import BoardState, new_board_state
from kifumill_core.shogi.encoding import write_leaf
from kifumill_core.shogi.endings import PLAYING
from kifumill_core.shogi.history import write_history
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.shogi.mate import find_mate

_new_scratch = stack_array(types.float32, MOVE_ROOM)


@inline
def _clear_tree(tree: Tree) -> Node:
    """Leave the root alone in the tree, with its board."""
    slot = tree.slot
    slot.node_count, slot.moves_used, slot.branches_used = 0, 0, 0
    slot.phase, slot.verdict = SEARCHING, PLAYING
    return start_node(tree, ROOT, 0)


@routine
def _plan_search(tree: Tree, settings: SettingsRecord) -> None:
    """Spare the budget on a forced move, and draw the noise, once the root's moves are listed."""
    slot = tree.slot
    if tree.nodes[ROOT].move_count == 1:
        slot.budget = min(slot.budget, 1)
    if slot.budget == 0:
        gumbel.draw_noise(tree, 1.0)
    elif settings.gumbel:
        gumbel.draw_noise(tree, settings.gumbel_noise)


@inline
def take_answer(
    tree: Tree, settings: SettingsRecord, cache: Cache, leaves: Leaves, model: int, first_row: int
) -> None:
    """Give a slot that is EVALUATING its answer.

    The model with the `model_tag` `model` answered the rows from `first_row` on. Earlier rows were
    answered by another, and are not cached.
    """
    slot = tree.slot
    leaf = tree.nodes[slot.node_count - 1]
    absorb(tree, leaf, leaves, cache, slot.row >= first_row and slot.asked_model == model)
    count_evaluation(tree, leaf, settings)
    slot.phase = SEARCHING


@inline
def run_search(
    tree: Tree,
    settings: SettingsRecord,
    exploration: Floats,
    cache: Cache,
    model: int,
    position: BoardState,
) -> None:
    """Search on until the slot is DONE, or is EVALUATING with its leaf in `position`."""
    slot, root, scratch = tree.slot, tree.nodes[ROOT], _new_scratch()
    while slot.phase < EVALUATING:
        if slot.phase == STARTED:
            leaf = _clear_tree(tree)
        elif root.visits > slot.budget or root.proof != OPEN:
            conclude(tree, settings)
            continue
        else:
            leaf = descend(tree, settings, exploration, scratch)
            if leaf.proof != OPEN:
                back_up(tree, leaf, proven_value(leaf.proof))
                continue

        at_root = leaf.depth == 0
        verdict = examine(tree, leaf, position, settings, cache, model)
        if verdict != PLAYING:
            leaf.proof = proof_of(verdict)
            back_up(tree, leaf, proven_value(leaf.proof))
            if at_root:
                slot.phase, slot.verdict, slot.value = DONE, verdict, proven_value(leaf.proof)
            continue

        # Only a position with no mate at the leaves' depth is ever evaluated, and so cached.
        cached = recall_leaf(tree, leaf, cache)
        plies = max(settings.leaf_mate_plies, settings.root_mate_plies if at_root else 0)
        plies = min(plies, slot.last_ply - slot.ply - leaf.depth)
        seeks = slot.allowed_count == 0 if at_root else not cached
        mate = find_mate(position, plies) if seeks else 0
        if mate and at_root:
            conclude_with_win(tree, mate)
        elif mate:
            leaf.proof = WON
            back_up(tree, leaf, 1.0)
        else:
            if at_root:
                _plan_search(tree, settings)
            if cached:
                count_evaluation(tree, leaf, settings)
            else:
                slot.phase = EVALUATING


@inline
def ask_network(tree: Tree, position: BoardState, leaves: Leaves, row: int, model: int) -> None:
    """Write the leaf at which `run_search` stopped as the next row of a batch."""
    slot = tree.slot
    leaf = tree.nodes[slot.node_count - 1]
    slot.row, slot.row_offset, slot.asked_model = row, leaves.offsets[row], model
    write_leaf(position, tree.moves[np.uint32(leaf.first_move) :], leaf.move_count, leaves, row)
    write_history(leaf.history, leaves.features[row])


@kernel
def step_searches(
    trees: Trees,
    settings: Records[SettingsRecord],
    exploration: Floats,
    cache: Cache,
    leaves: Leaves,
    model: int,
    first_row: int,
    first: int,
    end: int,
) -> int:
    """Give slots `first` to `end` their answers from `leaves`, and write their next leaves there.

    Gives the number of rows written. `model` and `first_row` are as for `take_answer`.
    """
    position, rows = new_board_state(), 0
    for index in range(first, end):
        tree = tree_at(trees, index)
        if tree.slot.phase == IDLE:
            continue
        if tree.slot.phase == EVALUATING:
            take_answer(tree, settings[0], cache, leaves, model, first_row)
        run_search(tree, settings[0], exploration, cache, model, position)
        if tree.slot.phase == EVALUATING:
            ask_network(tree, position, leaves, rows, model)
            rows += 1
    return rows
