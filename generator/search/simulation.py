"""One simulation: walk down to a new leaf, and settle it by the rules or the cache if they can."""

import numpy as np

from generator.evaluators.interface import READS_HISTORY
from generator.search import gumbel, puct
from generator.search.cache import Cache, expect, recall, remember
from generator.search.settings import SettingsRecord
from generator.search.tree import (
    DRAWN,
    LOST,
    OPEN,
    ROOT,
    SEEN_BUCKETS,
    WON,
    Floats,
    Node,
    Tree,
    back_up,
    copy_logits,
    grow,
    move_number_of,
)
from kifumill_core.jit import inline, routine, signed
from kifumill_core.jit.hashing import mix
from kifumill_core.jit.lanes import WIDTH
from kifumill_core.shogi.board import board_key
from kifumill_core.shogi.board_state import BoardState, may_declare, set_state
from kifumill_core.shogi.encoding import move_number_planes
from kifumill_core.shogi.endings import (
    CHECKED_FOREVER,
    CHECKING_FOREVER,
    DECLARED,
    MATED,
    PLAYING,
    repetition,
    ruling,
)
from kifumill_core.shogi.history import history_key
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.shogi.mate import find_mate
from kifumill_core.shogi.moves import list_moves


@inline
def descend(tree: Tree, settings: SettingsRecord, exploration: Floats, scratch: Floats) -> Node:
    """A new leaf, or an old one that is proven or ASKED."""
    index = signed(ROOT)
    while True:
        node = tree.nodes[index]
        if not settings.gumbel:
            rank = puct.choose(tree, node, settings, exploration)
        elif index == ROOT:
            rank = gumbel.choose_at_root(tree, settings)
        else:
            rank = gumbel.choose(tree, node, settings, scratch)
        if rank == node.branch_count:
            return grow(tree, index)
        index = signed(tree.children[node.first_branch + rank])
        if tree.nodes[index].proof != OPEN:
            return tree.nodes[index]


@inline
def _repetition_at(tree: Tree, leaf: Node) -> int:
    # A position comes back after four plies at the soonest, so few leaves need the full test.
    if tree.slot.seen[leaf.key & SEEN_BUCKETS - 1] + leaf.depth // 4 < 3:
        return PLAYING
    node = leaf
    while node.depth:
        step = tree.trail[tree.slot.ply + node.depth]
        step.key, step.in_check = node.key, node.in_check
        node = tree.nodes[node.parent]
    return repetition(tree.trail, tree.slot.ply + leaf.depth)


@routine
def _narrow_root(tree: Tree) -> None:
    """Replace the root's legal moves by those that the client allows."""
    slot = tree.slot
    tree.nodes[ROOT].move_count = slot.allowed_count
    for index in range(slot.allowed_count):
        tree.moves[index] = slot.allowed[index]
        slot.input_key = mix(slot.input_key, slot.allowed[index])


@inline
def examine(
    tree: Tree, leaf: Node, position: BoardState, settings: SettingsRecord, cache: Cache, model: int
) -> int:
    """Put a new node's board in `position`, list its moves, and give the rules' verdict on it."""
    slot = tree.slot
    leaf.key = board_key(leaf.board)
    # The move number changes its planes so seldom that it is in the key for every model.
    slot.input_key = mix(leaf.key ^ move_number_planes(move_number_of(tree, leaf)), model)
    if model & READS_HISTORY:
        slot.input_key = mix(slot.input_key, history_key(leaf.history))
    plies_left = slot.last_ply - slot.ply - leaf.depth
    if plies_left < settings.leaf_mate_plies:  # an entry also vouches that there is no mate
        slot.input_key = mix(slot.input_key, plies_left)
    expect(cache, slot.input_key)
    set_state(leaf.board, position)
    leaf.in_check, leaf.first_move = bool(position.checkers), slot.moves_used
    leaf.move_count = list_moves(position, tree.moves[np.uint32(slot.moves_used) :])
    if leaf.depth == 0 and slot.allowed_count:
        _narrow_root(tree)
    slot.moves_used += (leaf.move_count + WIDTH - 1) // WIDTH * WIDTH
    repeated = _repetition_at(tree, leaf)
    return ruling(leaf.move_count, repeated, may_declare(position), plies_left <= 0)


@inline
def proof_of(verdict: int) -> int:
    """WON, LOST or DRAWN, for the side to move in a game that is over."""
    if verdict in (MATED, CHECKING_FOREVER):
        return LOST
    return WON if verdict in (DECLARED, CHECKED_FOREVER) else DRAWN


@inline
def absorb(
    tree: Tree, leaf: Node, settings: SettingsRecord, leaves: Leaves, cache: Cache, cacheable: bool
) -> None:
    """Take the network's answer for a leaf."""
    slot, n = tree.slot, leaf.move_count
    leaf.value = leaves.values[slot.row]
    copy_logits(leaves.logits, slot.row_offset, tree.logits, leaf.first_move, n)
    if settings.policy_temperature != 1:
        for index in range(leaf.first_move, leaf.first_move + n):
            tree.logits[index] /= settings.policy_temperature
    if cacheable:
        remember(cache, slot.input_key, n, tree.logits, leaf.first_move, leaf.value)


@inline
def count_evaluation(tree: Tree, leaf: Node, settings: SettingsRecord) -> None:
    """Back up a leaf that now has its value and logits."""
    if leaf.depth == 0:
        copy_logits(tree.logits, 0, tree.slot.root_logits, 0, leaf.move_count)
        if settings.gumbel or tree.slot.budget == 0:
            gumbel.prepare_root(tree, settings)
        else:
            puct.prepare_root(tree, settings)
    back_up(tree, leaf, leaf.value)


@inline
def settle_leaf(
    tree: Tree, leaf: Node, position: BoardState, settings: SettingsRecord, cache: Cache
) -> bool:
    """Back up the leaf that was just examined, if the cache or a mate gives its value.

    Only a position with no mate at the leaves' depth is ever evaluated, and so cached.
    """
    slot = tree.slot
    leaf.value = recall(cache, slot.input_key, leaf.move_count, tree.logits, leaf.first_move)
    if leaf.value >= 0:
        count_evaluation(tree, leaf, settings)
        return True
    plies = min(settings.leaf_mate_plies, slot.last_ply - slot.ply - leaf.depth)
    if leaf.depth and find_mate(position, plies):
        leaf.proof = WON
        back_up(tree, leaf, 1.0)
        return True
    return False
