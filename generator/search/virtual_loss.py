"""Many leaves a batch from one PUCT tree, for a client that has only one position to search.

A leaf that is with the network counts as a lost visit on its way from the root, so that the next
simulations go elsewhere. One that reaches such a leaf all the same is a *collision*: it adds its
own virtual loss until the batch is full, and nothing else.
"""

from typing import Protocol

import numpy as np

from generator.search.cache import Cache
from generator.search.result import conclude, is_searched
from generator.search.root_mates import Solvers, solve_on, solver_at
from generator.search.settings import SettingsRecord
from generator.search.simulation import absorb, descend, examine, proof_of, settle_leaf
from generator.search.stepping import ask_network
from generator.search.tree import (
    ASKED,
    DONE,
    OPEN,
    ROOT,
    Floats,
    Node,
    Tree,
    Trees,
    back_up,
    proven_value,
    refresh_branch,
    tree_at,
)
from kifumill_core.jit import inline, kernel
from kifumill_core.jit.records import Int32, Int64, Records, record_dtype
from kifumill_core.shogi.board_state import new_board_state
from kifumill_core.shogi.endings import PLAYING
from kifumill_core.shogi.leaves import Leaves

TRIES_PER_ROW = 4
"""A step ends after this many simulations for each row that it should fill."""
_SLICE = 256  # nodes of df-pn a step


class Question(Protocol):
    """What the search remembers of one row of a group."""

    input_key: Int64
    model: Int64
    node: Int32
    collision: Int32  # scratch for one step, with no tie to the row: a node that was met again


QUESTION = record_dtype(Question)


@inline
def _hold(tree: Tree, leaf: Node, change: int) -> None:
    """Add virtual losses on the way to the root, or take them back."""
    node = leaf
    while node.depth:
        node.waiting += change
        refresh_branch(tree, node)
        node = tree.nodes[np.uint32(node.parent)]
    node.waiting += change


@inline
def _index_of(tree: Tree, node: Node) -> int:
    return tree.children[tree.nodes[node.parent].first_branch + node.rank]


@inline
def _gather(
    tree: Tree,
    settings: SettingsRecord,
    exploration: Floats,
    cache: Cache,
    questions: Records[Question],
    leaves: Leaves,
    model: int,
    wanted: int,
) -> int:
    """Write up to `wanted` leaves. Gives how many."""
    root, position, rows, collisions = tree.nodes[ROOT], new_board_state(), 0, 0
    for _ in range(TRIES_PER_ROW * wanted):
        spent = root.visits + root.waiting - collisions > tree.slot.budget
        if spent or wanted in (rows, collisions) or root.proof != OPEN:
            break
        leaf, held = descend(tree, settings, exploration, exploration), 0
        if leaf.proof == ASKED:
            questions[collisions].collision, held = _index_of(tree, leaf), 1
            collisions += 1
        elif leaf.proof != OPEN:
            back_up(tree, leaf, proven_value(leaf.proof))
        else:
            verdict = examine(tree, leaf, position, settings, cache, model)
            if verdict != PLAYING:
                leaf.proof = proof_of(verdict)
                back_up(tree, leaf, proven_value(leaf.proof))
            elif not settle_leaf(tree, leaf, position, settings, cache):
                ask_network(tree, position, leaves, rows, model)
                question, leaf.proof, held = questions[rows], ASKED, 1
                question.node, question.input_key = tree.slot.node_count - 1, tree.slot.input_key
                question.model = model
                rows += 1
        _hold(tree, leaf, held)  # even with 0, since `back_up` knows of no virtual loss
    for index in range(collisions):
        _hold(tree, tree.nodes[questions[index].collision], -1)
    return rows


@kernel
def step_batch(
    trees: Trees,
    solvers: Solvers,
    settings: Records[SettingsRecord],
    exploration: Floats,
    cache: Cache,
    questions: Records[Question],
    leaves: Leaves,
    model: int,
    first_row: int,
    answered: int,
    wanted: int,
) -> int:
    """Give slot 0 the `answered` rows of `leaves`, and write up to `wanted` new ones there.

    The slot's root has been evaluated. It becomes DONE once its search is over and no group has
    rows, or as soon as df-pn finds a mate. Gives the rows written. `model` and `first_row` are as
    for `take_answer`.
    """
    tree = tree_at(trees, 0)
    slot = tree.slot
    for row in range(answered):
        leaf = tree.nodes[questions[row].node]
        slot.row, slot.row_offset = row, leaves.offsets[row]
        slot.input_key, leaf.proof = questions[row].input_key, OPEN
        cacheable = row >= first_row and questions[row].model == model
        absorb(tree, leaf, settings[0], leaves, cache, cacheable)
        back_up(tree, leaf, leaf.value)
        _hold(tree, leaf, -1)
    if slot.solving:
        solve_on(tree, solver_at(solvers, 0), _SLICE)
    if slot.phase == DONE:
        return 0
    if not is_searched(tree, settings[0]):
        return _gather(tree, settings[0], exploration, cache, questions, leaves, model, wanted)
    if not slot.solving and tree.nodes[ROOT].waiting == 0:
        conclude(tree, settings[0])
    return 0
