"""Runs a slot's search from one network evaluation to the next.

A client's kernel calls `take_answer`, `run_search` and `ask_network` for each slot of a group.
`step_searches` is that kernel for the clients that need nothing compiled between two searches.
"""

import numpy as np
from numba.core import types

from generator.search import gumbel
from generator.search.cache import Cache
from generator.search.lookahead import look_ahead
from generator.search.result import conclude, is_searched
from generator.search.reuse import keep_tree, keeps_tree
from generator.search.root_mates import (
    SLICE,
    WAITING_SLICE,
    Solvers,
    seek_mate,
    solve_on,
    solver_at,
)
from generator.search.settings import SettingsRecord
from generator.search.simulation import (
    absorb,
    count_evaluation,
    descend,
    examine,
    proof_of,
    settle_leaf,
)
from generator.search.tree import (
    DONE,
    EVALUATING,
    IDLE,
    MOVE_ROOM,
    NOTHING_KEPT,
    OPEN,
    ROOT,
    SEARCHING,
    STARTED,
    WAITING,
    Floats,
    Node,
    Tree,
    Trees,
    back_up,
    move_number_of,
    proven_value,
    start_node,
    tree_at,
)
from kifumill_core.jit import inline, kernel, routine
from kifumill_core.jit.primitives import stack_array
from kifumill_core.jit.records import Records
from kifumill_core.shogi.board_state import BoardState, new_board_state, set_state
from kifumill_core.shogi.dfpn import Solver
from kifumill_core.shogi.encoding import write_leaf, write_move_number
from kifumill_core.shogi.endings import PLAYING
from kifumill_core.shogi.history import write_history
from kifumill_core.shogi.leaves import Leaves

_new_scratch = stack_array(types.float32, MOVE_ROOM)


@inline
def _clear_tree(tree: Tree, settings: SettingsRecord) -> Node:
    """Leave the root alone in the tree, with its board."""
    slot = tree.slot
    slot.node_count, slot.moves_used, slot.branches_used = 0, 0, 0
    slot.phase, slot.verdict = SEARCHING, PLAYING
    slot.kept = ROOT if settings.reuse_tree and not slot.allowed_count else NOTHING_KEPT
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


@routine
def _resume_tree(
    tree: Tree, solver: Solver, settings: SettingsRecord, position: BoardState
) -> None:
    """Begin a search whose root an earlier one has visited. `position` is scratch."""
    keep_tree(tree, settings)
    tree.slot.phase = SEARCHING
    set_state(tree.nodes[ROOT].board, position)
    seek_mate(tree, solver, settings, position)
    _plan_search(tree, settings)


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
    absorb(tree, leaf, settings, leaves, cache, slot.row >= first_row and slot.asked_model == model)
    count_evaluation(tree, leaf, settings)
    slot.phase = SEARCHING


@inline
def run_search(
    tree: Tree,
    solver: Solver,
    settings: SettingsRecord,
    exploration: Floats,
    cache: Cache,
    model: int,
    position: BoardState,
) -> None:
    """Search on until the slot is DONE, WAITING, or EVALUATING with its leaf in `position`."""
    slot, scratch = tree.slot, _new_scratch()
    nodes = SLICE
    if slot.phase == WAITING:
        slot.phase, nodes = SEARCHING, WAITING_SLICE
    if slot.solving:
        solve_on(tree, solver, nodes)
    while slot.phase < EVALUATING:
        if slot.phase == STARTED:
            if keeps_tree(tree, settings):
                _resume_tree(tree, solver, settings, position)
                continue
            leaf = _clear_tree(tree, settings)
        elif is_searched(tree, settings):
            if slot.solving:
                slot.phase = WAITING
            else:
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

        if at_root:
            seek_mate(tree, solver, settings, position)
            if slot.phase == DONE:
                return
            _plan_search(tree, settings)
        if not settle_leaf(tree, leaf, position, settings, cache):
            slot.phase = EVALUATING


@inline
def ask_network(tree: Tree, position: BoardState, leaves: Leaves, row: int, model: int) -> None:
    """Write the leaf at which `run_search` stopped as the next row of a batch."""
    slot = tree.slot
    leaf = tree.nodes[slot.node_count - 1]
    slot.row, slot.row_offset, slot.asked_model = row, leaves.offsets[row], model
    write_leaf(position, tree.moves[np.uint32(leaf.first_move) :], leaf.move_count, leaves, row)
    write_move_number(move_number_of(tree, leaf), leaves.features[row])
    write_history(leaf.history, leaves.features[row])


@kernel
def step_searches(
    trees: Trees,
    solvers: Solvers,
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
        look_ahead(trees, index, end)
        tree = tree_at(trees, index)
        if tree.slot.phase == IDLE:
            continue
        if tree.slot.phase == EVALUATING:
            take_answer(tree, settings[0], cache, leaves, model, first_row)
        run_search(
            tree, solver_at(solvers, index), settings[0], exploration, cache, model, position
        )
        if tree.slot.phase == EVALUATING:
            ask_network(tree, position, leaves, rows, model)
            rows += 1
    return rows
