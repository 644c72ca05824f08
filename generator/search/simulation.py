"""One simulation: walk down to a new leaf, and settle it by the rules or the cache if they can."""

from typing import Any

import numpy as np

from generator.evaluators.interface import READS_HISTORY
from generator.search import gumbel, puct
from generator.search.cache import Cache, expect, recall, remember
from generator.search.tree import (
    DRAWN,
    LOST,
    OPEN,
    ROOT,
    SEEN_BUCKETS,
    WON,
    Node,
    Rules,
    Tree,
    back_up,
    copy_logits,
    grow,
)
from kifumill_core.jit import inline, signed
from kifumill_core.jit.hashing import mix
from kifumill_core.jit.lanes import WIDTH
from kifumill_core.shogi.board import board_key
from kifumill_core.shogi.board_state import BoardState, may_declare, set_state
from kifumill_core.shogi.endings import (
    CHECKED_FOREVER,
    CHECKING_FOREVER,
    DECLARED,
    MATED,
    OUT_OF_MOVES,
    PLAYING,
    repetition,
)
from kifumill_core.shogi.history import history_key
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.shogi.moves import list_moves


@inline
def descend(tree: Tree, rules: Rules, exploration: Any, scratch: Any) -> Node:
    """A new leaf, or an old one that is proven."""
    index = signed(ROOT)
    while True:
        node = tree.nodes[index]
        if not rules.gumbel:
            rank = puct.choose(tree, node, rules, exploration)
        elif index == ROOT:
            rank = gumbel.choose_at_root(tree, rules)
        else:
            rank = gumbel.choose(tree, node, rules, scratch)
        if rank == node.branch_count:
            return grow(tree, index)
        index = signed(tree.children[node.first_branch + rank])
        if tree.nodes[index].proof != OPEN:
            return tree.nodes[index]


@inline
def _repetition_at(tree: Tree, leaf: Node) -> int:
    # A position comes back after four plies at the soonest, so few leaves need the full test.
    if tree.seat.seen[leaf.key & SEEN_BUCKETS - 1] + leaf.depth // 4 < 3:
        return PLAYING
    node = leaf
    while node.depth:
        step = tree.trail[tree.seat.ply + node.depth]
        step.key, step.in_check = node.key, node.in_check
        node = tree.nodes[node.parent]
    return repetition(tree.trail, tree.seat.ply + leaf.depth)


@inline
def examine(
    tree: Tree, leaf: Node, position: BoardState, rules: Rules, cache: Cache, model: int
) -> int:
    """BoardState a new node, list its moves, and give the rules' verdict on it."""
    seat = tree.seat
    leaf.key = board_key(leaf.board)
    seat.input_key = mix(leaf.key, model)
    if model & READS_HISTORY:
        seat.input_key = mix(seat.input_key, history_key(leaf.history))
    plies_left = rules.max_plies - seat.ply - leaf.depth
    if plies_left < rules.leaf_mate_plies:  # an entry also vouches that there is no mate
        seat.input_key = mix(seat.input_key, plies_left)
    expect(cache, seat.input_key)
    set_state(leaf.board, position)
    leaf.in_check, leaf.first_move = bool(position.checkers), seat.moves_used
    leaf.move_count = list_moves(position, tree.moves[np.uint32(seat.moves_used) :])
    seat.moves_used += (leaf.move_count + WIDTH - 1) // WIDTH * WIDTH
    if leaf.move_count == 0:
        return MATED
    verdict = _repetition_at(tree, leaf)
    if verdict != PLAYING:
        return verdict
    if may_declare(position):
        return DECLARED
    return PLAYING if plies_left > 0 else OUT_OF_MOVES


@inline
def proof_of(verdict: int) -> int:
    if verdict in (MATED, CHECKING_FOREVER):
        return LOST
    return WON if verdict in (DECLARED, CHECKED_FOREVER) else DRAWN


@inline
def recall_leaf(tree: Tree, leaf: Node, cache: Cache) -> bool:
    leaf.value = recall(cache, tree.seat.input_key, leaf.move_count, tree.logits, leaf.first_move)
    return leaf.value >= 0


@inline
def absorb(tree: Tree, leaf: Node, leaves: Leaves, cache: Cache, cacheable: bool) -> None:
    """Take the network's answer for a leaf."""
    seat, n = tree.seat, leaf.move_count
    leaf.value = leaves.values[seat.row]
    copy_logits(leaves.logits, seat.row_offset, tree.logits, leaf.first_move, n)
    if cacheable:
        remember(cache, seat.input_key, n, tree.logits, leaf.first_move, leaf.value)


@inline
def count_evaluation(tree: Tree, leaf: Node, rules: Rules) -> None:
    """The leaf has its value and logits."""
    if leaf.depth == 0:
        copy_logits(tree.logits, 0, tree.seat.root_logits, 0, leaf.move_count)
        if rules.gumbel or tree.seat.budget == 0:
            gumbel.prepare_root(tree, rules)
        else:
            puct.prepare_root(tree, rules)
    back_up(tree, leaf, leaf.value)
