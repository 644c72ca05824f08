"""The memory of a search thread: one game and one search tree for each seat.

It is allocated once and linked by index. Only its own thread touches it.

A node keeps its legal moves and their logits, and nothing else for a move that was never tried.
A tried move is a *branch*, with its statistics in parallel arrays. Both searches rank untried
moves by prior alone, so choosing looks at the branches and at one *candidate*, the best untried
move. Most nodes are never chosen from, and never pay for a softmax.

Values run from 0 to 1. A node's are for its side to move, a branch's for the side that plays it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kifumill_core.jit import inline, pasted
from kifumill_core.jit.lanes import (
    WIDTH,
    Lanes,
    exp,
    lane_numbers,
    largest,
    load,
    maximum,
    spread,
    store,
    total,
    where_greater,
)
from kifumill_core.shogi.board import BOARD, play
from kifumill_core.shogi.history import remember_move
from kifumill_core.shogi.leaves import HISTORY_PLIES, MAX_MOVES

MOVE_ROOM = MAX_MOVES + -MAX_MOVES % WIDTH
"""A node's moves are padded to whole vectors."""
BRANCH_ROOM = 2 * WIDTH
"""Enough for each node, on average, since a node's block of branches grows by doubling."""
SEEN_BUCKETS = 1024
ROOT = 0
NEVER = -1e30
"""The logit of a move that is tried or is padding, and the mean of a padding branch."""
OPEN, WON, LOST, DRAWN = range(4)
NO_CANDIDATE, UNKNOWN_CANDIDATE = -1, -2

NODE = np.dtype(
    [
        ("board", BOARD),
        ("history", np.uint16, (HISTORY_PLIES,)),
        ("key", np.int64),
        ("value_sum", np.float64),
        ("log_total", np.float64),  # a prior is exp(logit - log_total)
        ("tried_prior", np.float64),
        ("candidate_prior", np.float64),
        ("value", np.float32),  # the network's
        ("visits", np.int32),  # its own evaluation included
        ("parent", np.int32),
        ("first_move", np.int32),
        ("first_branch", np.int32),
        ("move_count", np.int16),
        ("branch_count", np.int16),
        ("refuted", np.int16),  # branches proven to lose
        ("candidate", np.int16),
        ("rank", np.int16),  # among the parent's branches
        ("move_index", np.int16),  # among the parent's moves
        ("depth", np.int16),
        ("move", np.uint16),  # that led here, in the parent's view
        ("proof", np.uint8),
        ("in_check", np.bool_),
    ],
    align=True,
)

SEAT = np.dtype(
    [
        ("phase", np.int32),
        ("verdict", np.int32),
        ("ply", np.int32),
        ("policy_entries", np.int32),
        ("moves_played", np.int64),  # in all the seat's games
        ("seed", np.int64),
        ("random_state", np.int64),
        ("resign_below", np.float64),
        ("opening_plies", np.int32),  # moves before this ply are drawn from the bare policy
        ("budget", np.int32),  # simulations for this move
        ("full_search", np.bool_),
        ("node_count", np.int32),
        ("moves_used", np.int32),
        ("branches_used", np.int32),
        # The leaf that is with the network.
        ("row", np.int32),
        ("row_offset", np.int32),
        ("input_key", np.int64),
        ("asked_model", np.int64),
        # Sequential halving.
        ("survivors", np.int32),
        ("passes_left", np.int32),
        ("left_in_pass", np.int32),
        ("pass_visits", np.int32),
        ("root_logits", np.float32, (MOVE_ROOM,)),
        ("noise", np.float32, (MOVE_ROOM,)),
        (
            "seen",
            np.uint8,
            (SEEN_BUCKETS,),
        ),  # the game's positions, counted by their keys' low bits
    ],
    align=True,
)

PLY = np.dtype(
    [
        ("code", np.uint16),
        ("policy_count", np.uint16),
        ("value", np.float32),
        ("model", np.int32),
        ("full_search", np.bool_),
    ],
    align=True,
)

Node = Any
Rules = Any
"""A record of every search and self-play setting that is a number, by the setting's name."""


class Tree(NamedTuple):
    """One seat's memory. The same fields with a leading seat axis make a whole forest."""

    seat: Any
    nodes: Any
    moves: Any
    logits: Any
    priors: Any  # from here to `children`, by branch
    visits: Any
    means: Any
    children: Any
    trail: Any
    plies: Any
    policy_codes: Any
    policy_weights: Any


@pasted
def tree_at(forest: Tree, index: int) -> Tree:
    return Tree(
        forest.seat[index],
        forest.nodes[index],
        forest.moves[index],
        forest.logits[index],
        forest.priors[index],
        forest.visits[index],
        forest.means[index],
        forest.children[index],
        forest.trail[index],
        forest.plies[index],
        forest.policy_codes[index],
        forest.policy_weights[index],
    )


@inline
def first_best(scores: Lanes, places: Lanes) -> int:
    """The lowest place among the lanes with the highest score."""
    beaten = spread(largest(scores))
    return int(-largest(where_greater(beaten, scores, spread(NEVER), spread(0.0) - places)))


@inline
def best_logit(logits: Any, start: int, n: int) -> int:
    best, places, here = spread(NEVER), spread(0.0), lane_numbers()
    for index in range(start, start + n, WIDTH):
        lanes = load(logits, index)
        places, best = where_greater(lanes, best, here, places), maximum(lanes, best)
        here = here + spread(float(WIDTH))
    return first_best(best, places)


@inline
def log_sum_exp(logits: Any, start: int, n: int, top: float) -> float:
    """`top` is the largest of the logits."""
    sums = spread(0.0)
    for index in range(start, start + n, WIDTH):
        sums = sums + exp(load(logits, index) - spread(top))
    return top + math.log(np.float64(total(sums)))


@inline
def copy_logits(source: Any, start: int, target: Any, place: int, n: int) -> None:
    """Copy whole vectors, with NEVER past the last of the `n`."""
    here = lane_numbers()
    for index in range(0, n, WIDTH):
        lanes = where_greater(spread(float(n)), here, load(source, start + index), spread(NEVER))
        store(target, place + index, lanes)
        here = here + spread(float(WIDTH))


@inline
def prior_of(logit: float, log_total: float) -> float:
    """Never zero, so that a prior-weighted mean always exists."""
    return math.exp(max(logit - log_total, -80.0))


@inline
def find_candidate(tree: Tree, node: Node) -> None:
    if node.candidate != UNKNOWN_CANDIDATE:
        return
    node.candidate = best_logit(tree.logits, node.first_move, node.move_count)
    logit = tree.logits[node.first_move + node.candidate]
    if node.branch_count == 0:
        node.log_total = log_sum_exp(tree.logits, node.first_move, node.move_count, logit)
    node.candidate_prior = prior_of(logit, node.log_total)


@inline
def start_node(tree: Tree, parent: int, depth: int) -> Node:
    node = tree.nodes[tree.seat.node_count]
    tree.seat.node_count += 1
    node.parent, node.depth, node.proof, node.candidate = parent, depth, OPEN, UNKNOWN_CANDIDATE
    node.visits, node.value_sum, node.tried_prior = 0, 0.0, 0.0
    node.move_count, node.branch_count, node.refuted = 0, 0, 0
    return node


@inline
def _widen(tree: Tree, node: Node) -> None:
    """Move a node's branches to a block twice the size."""
    used, old, new = node.branch_count, node.first_branch, tree.seat.branches_used
    size = max(WIDTH, 2 * used)
    for index in range(used):
        tree.priors[new + index] = tree.priors[old + index]
        tree.visits[new + index] = tree.visits[old + index]
        tree.means[new + index] = tree.means[old + index]
        tree.children[new + index] = tree.children[old + index]
    for index in range(new + used, new + size, WIDTH):
        store(tree.priors, index, spread(0.0))
        store(tree.visits, index, spread(0.0))
        store(tree.means, index, spread(NEVER))
    node.first_branch, tree.seat.branches_used = new, new + size


@inline
def grow(tree: Tree, index: int) -> Node:
    """Make a branch of a node's candidate, and return the new leaf."""
    node = tree.nodes[index]
    rank = node.branch_count
    if rank == 0 or (rank >= WIDTH and rank & rank - 1 == 0):
        _widen(tree, node)
    branch, place = node.first_branch + rank, node.first_move + node.candidate
    tree.priors[branch], tree.means[branch] = node.candidate_prior, 0.0
    tree.children[branch], tree.logits[place] = tree.seat.node_count, NEVER

    leaf = start_node(tree, index, node.depth + 1)
    leaf.rank, leaf.move_index, leaf.move = rank, node.candidate, tree.moves[place]
    play(node.board, leaf.move, leaf.board)
    remember_move(node.history, leaf.move, leaf.history)
    node.branch_count, node.tried_prior = rank + 1, node.tried_prior + node.candidate_prior
    node.candidate = UNKNOWN_CANDIDATE if rank + 1 < node.move_count else NO_CANDIDATE
    return leaf


@inline
def proven_value(proof: int) -> float:
    return 1.0 if proof == WON else 0.0 if proof == LOST else 0.5


@inline
def back_up(tree: Tree, leaf: Node, leaf_value: float) -> None:
    """Count a visit on the way to the root, and pass on what a new proof implies."""
    node, value, newly_proven = leaf, np.float64(leaf_value), leaf.visits == 0
    while True:
        node.visits += 1
        node.value_sum += value
        if node.depth == 0:
            return
        parent = tree.nodes[np.uint32(node.parent)]
        branch = np.uint32(parent.first_branch + node.rank)
        tree.visits[branch] = node.visits
        if node.proof == OPEN:
            tree.means[branch] = 1.0 - node.value_sum / node.visits
        else:
            tree.means[branch] = 1.0 - proven_value(node.proof)
            if newly_proven and node.proof == LOST:
                parent.proof = WON
            elif newly_proven and node.proof == WON:
                parent.refuted += 1
                parent.proof = LOST if parent.refuted == parent.move_count else OPEN
        node, value, newly_proven = parent, 1.0 - value, True
