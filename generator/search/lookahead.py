"""Fetches the next slots' memory while this one is searched.

A group's trees are far larger than the CPU's cache, and each slot's step would begin with a chain
of misses. Each link is fetched one slot earlier than the next, so none is waited for.
"""

from typing import Any

from generator.search.tree import EVALUATING, NODE, ROOT, Node, Trees
from kifumill_core.jit import inline
from kifumill_core.jit.primitives import prefetch_byte

_LINE = 64
_NODE_BYTES = NODE.itemsize


@inline
def _fetch(array: Any, first: int, size: int) -> None:
    """`size` bytes, from item `first` on."""
    for offset in range(0, size + _LINE - 1, _LINE):
        prefetch_byte(array, first * array.itemsize + offset)


@inline
def _fetch_branches(trees: Trees, index: int, node: Node) -> None:
    _fetch(trees.priors[index], node.first_branch, 4 * node.branch_count)
    _fetch(trees.visits[index], node.first_branch, 4 * node.branch_count)
    _fetch(trees.means[index], node.first_branch, 4 * node.branch_count)
    _fetch(trees.children[index], node.first_branch, 4 * node.branch_count)


@inline
def look_ahead(trees: Trees, index: int, end: int) -> None:
    """Call it before stepping slot `index` of a group that ends at `end`."""
    if index + 4 < end:
        _fetch(trees.slots, index + 4, 2 * _LINE)
    if index + 3 < end:
        slot, nodes = trees.slots[index + 3], trees.nodes[index + 3]
        _fetch(nodes, ROOT, _NODE_BYTES)
        _fetch(nodes, slot.node_count - 1, 2 * _NODE_BYTES)  # the leaf, and room for the next
    if index + 2 < end and trees.slots[index + 2].phase == EVALUATING:
        slot, nodes = trees.slots[index + 2], trees.nodes[index + 2]
        leaf = nodes[slot.node_count - 1]
        _fetch(nodes, leaf.parent, _NODE_BYTES)
        _fetch(trees.logits[index + 2], leaf.first_move, 4 * leaf.move_count)
        _fetch(trees.moves[index + 2], slot.moves_used, 2 * leaf.move_count)
    if index + 1 < end and trees.slots[index + 1].phase == EVALUATING:
        slot, nodes = trees.slots[index + 1], trees.nodes[index + 1]
        parent = nodes[nodes[slot.node_count - 1].parent]
        _fetch(nodes, parent.parent, _NODE_BYTES)
        _fetch_branches(trees, index + 1, parent)
        _fetch_branches(trees, index + 1, nodes[ROOT])
