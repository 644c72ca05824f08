"""Keeps the part of a PUCT tree that lies under the new root, and moves it to the front."""

import math
from typing import Any

from generator.search import puct
from generator.search.settings import SettingsRecord
from generator.search.tree import (
    NEVER,
    NO_CANDIDATE,
    NOTHING_KEPT,
    ROOT,
    UNKNOWN_CANDIDATE,
    Node,
    Tree,
    best_logit,
    copy_logits,
    log_sum_exp,
    open_branches,
    prior_of,
    refresh_branch,
)
from kifumill_core.jit import inline, routine, signed
from kifumill_core.jit.lanes import WIDTH, load, store


@inline
def keeps_tree(tree: Tree, settings: SettingsRecord) -> bool:
    """Whether the search that was just started goes on from an earlier one's tree."""
    slot = tree.slot
    if slot.kept == NOTHING_KEPT or settings.gumbel or slot.budget == 0 or slot.allowed_count:
        return False
    return tree.nodes[slot.kept].branch_count > 0


@inline
def _move_moves(tree: Tree, node: Node) -> None:
    old, new = signed(node.first_move), signed(tree.slot.moves_used)
    size = (node.move_count + WIDTH - 1) // WIDTH * WIDTH
    for index in range(size):
        tree.moves[new + index] = tree.moves[old + index]
    for index in range(0, size, WIDTH):
        store(tree.logits, new + index, load(tree.logits, old + index))
    node.first_move, tree.slot.moves_used = new, new + size


@inline
def _move_nodes(tree: Tree) -> None:
    """A child lies after its parent, and so do its moves, so one pass in place loses nothing.

    A node that is to be kept is marked by its parent's new index, with the bits inverted.
    """
    slot, nodes = tree.slot, tree.nodes
    end, depth = signed(slot.node_count), signed(nodes[slot.kept].depth)
    nodes[slot.kept].parent, slot.node_count, slot.moves_used = ~ROOT, 0, 0
    for old in range(slot.kept, end):
        if nodes[old].parent >= 0:
            continue
        places: Any = nodes
        places[slot.node_count] = nodes[old]
        node = nodes[slot.node_count]
        node.parent, node.depth = ~node.parent, node.depth - depth
        _move_moves(tree, node)
        for branch in range(node.first_branch, node.first_branch + node.branch_count):
            child = nodes[tree.children[branch]]
            child.parent, child.prior = ~slot.node_count, tree.priors[branch]
        slot.node_count += 1


@inline
def _rebuild_branches(tree: Tree) -> None:
    """Blocks of branches lie in no order, so they are made anew from the nodes."""
    tree.slot.branches_used = 0
    for index in range(tree.slot.node_count):
        node = tree.nodes[index]
        if node.branch_count:
            size = signed(WIDTH)
            while size < node.branch_count:
                size *= 2
            open_branches(tree, node, size)
        if index:
            branch = tree.nodes[node.parent].first_branch + node.rank
            tree.priors[branch], tree.children[branch] = node.prior, index
            refresh_branch(tree, node)


@inline
def _recover_logits(tree: Tree) -> None:
    """A tried move has given up its logit for a prior."""
    root = tree.nodes[ROOT]
    copy_logits(tree.logits, 0, tree.slot.root_logits, 0, root.move_count)
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        index = tree.nodes[tree.children[branch]].move_index
        tree.slot.root_logits[index] = math.log(tree.priors[branch]) + root.log_total


@inline
def _renew_priors(tree: Tree, settings: SettingsRecord) -> None:
    """Give the root's moves, tried or not, the priors that a new root would have."""
    root = tree.nodes[ROOT]
    copy_logits(tree.slot.root_logits, 0, tree.logits, 0, root.move_count)
    puct.prepare_root(tree, settings)
    top = tree.logits[best_logit(tree.logits, 0, root.move_count)]
    root.log_total, root.tried_prior = log_sum_exp(tree.logits, 0, root.move_count, top), 0.0
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        index = tree.nodes[tree.children[branch]].move_index
        tree.priors[branch], tree.logits[index] = (
            prior_of(tree.logits[index], root.log_total),
            NEVER,
        )
        root.tried_prior += tree.priors[branch]
    root.candidate = UNKNOWN_CANDIDATE if root.branch_count < root.move_count else NO_CANDIDATE


@routine
def keep_tree(tree: Tree, settings: SettingsRecord) -> None:
    """Make the `kept` node the root, with its visits, and drop all that is not under it."""
    if tree.slot.kept != ROOT:
        _move_nodes(tree)
        _rebuild_branches(tree)
        _recover_logits(tree)
    _renew_priors(tree, settings)
    tree.slot.kept = ROOT
