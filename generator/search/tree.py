"""The memory of a search thread: one search tree for each slot.

It is allocated once and linked by index. Only its own thread touches it.

A node keeps its legal moves and their logits, and nothing else for a move that was never tried.
A tried move is a *branch*, with its statistics in parallel arrays. Both searches rank untried
moves by prior alone, so choosing looks at the branches and at one *candidate*, the best untried
move. Most nodes are never chosen from, and never pay for a softmax.

Values run from 0 to 1. A node's are for its side to move, a branch's for the side that plays it.
"""

import math
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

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
from kifumill_core.jit.records import (
    Bool,
    Float32,
    Float64,
    Int16,
    Int32,
    Int64,
    Records,
    UInt8,
    UInt16,
    record_dtype,
)
from kifumill_core.shogi.board import BOARD, Board, play
from kifumill_core.shogi.dfpn import MOST_PLIES
from kifumill_core.shogi.endings import Trail
from kifumill_core.shogi.history import History, remember_move
from kifumill_core.shogi.leaves import HISTORY_PLIES, MAX_MOVES
from kifumill_core.shogi.moves import MoveList

MOVE_ROOM = MAX_MOVES + -MAX_MOVES % WIDTH
"""A node's moves are padded to whole vectors."""
BRANCH_ROOM = 2 * WIDTH
"""Enough for each node, on average, since a node's block of branches grows by doubling."""
SEEN_BUCKETS = 1024
ROOT = 0
NEVER = -1e30
"""The logit of a move that is tried or is padding, and the mean of a padding branch."""
OPEN, WON, LOST, DRAWN, ASKED = range(5)
"""A node's `proof`. Under virtual loss, a leaf is ASKED while it is with the network."""
NOTHING_KEPT = -1
NO_CANDIDATE, UNKNOWN_CANDIDATE = -1, -2
IDLE, STARTED, SEARCHING, EVALUATING, WAITING, DONE = range(6)
"""A slot's phases. EVALUATING waits for the network, WAITING for df-pn, and DONE for the client."""
NO_PROOF = -3
"""A `proof_ply` that no ply follows by one or two."""

Floats = NDArray[np.float32]


class Node(Protocol):
    """A position in a tree. Its board is seen by its side to move."""

    board: Annotated[Board, BOARD]
    history: Annotated[History, (np.uint16, HISTORY_PLIES)]
    key: Int64
    value_sum: Float64
    log_total: Float64  # a prior is exp(logit - log_total)
    tried_prior: Float64
    candidate_prior: Float64
    value: Float32  # the network's
    prior: Float32  # a copy of its branch's, while the tree is moved
    visits: Int32  # its own evaluation included
    waiting: Int32  # virtual losses
    parent: Int32
    first_move: Int32
    first_branch: Int32
    move_count: Int16
    branch_count: Int16
    refuted: Int16  # branches proven to lose
    candidate: Int16
    rank: Int16  # among the parent's branches
    move_index: Int16  # among the parent's moves
    depth: Int16
    move: UInt16  # that led here, in the parent's view
    proof: UInt8
    in_check: Bool


class Slot(Protocol):
    """The state of one search: what was asked, how far it has come, and its result."""

    phase: Int32
    # The question. The root's board and latest moves are in the root node.
    ply: Int32  # moves that led to the root
    first_move_number: Int32  # as in the SFEN of the position at ply 0
    last_ply: Int32  # the game is drawn at this ply
    budget: Int32  # simulations. With 0 the move is drawn from the bare policy
    explores: Bool  # whether PUCT adds its noise at the root
    random_state: Int64
    allowed_count: Int32  # unless it is 0, the root has only the first so many of `allowed`
    # The result, for the side to move. `policy` belongs to it too.
    verdict: Int32  # unless it is PLAYING, the game is over at the root and there is no move
    move: UInt16  # in the mover's view
    proven: Bool  # the move comes from the proof of a mate, and is the whole policy
    value: Float32  # NaN if the budget was 0
    # How much of the tree's memory is in use.
    node_count: Int32
    moves_used: Int32
    branches_used: Int32
    kept: Int32  # the node of the last search that has the root's position, or NOTHING_KEPT
    # The leaf that is with the network.
    row: Int32
    row_offset: Int32
    input_key: Int64
    asked_model: Int64
    # The search by df-pn.
    solving: Bool  # it has more to do at this root
    solved_from: Int32  # the ply of the position at which it began
    recalls: Bool  # it has begun at an earlier ply, to find this game's proof again
    has_threefold: Bool  # some position up to the root has occurred three times
    proof_ply: Int32  # the latest ply whose move came from its proof, and was not passed over
    line_length: Int32  # of `line`, from that ply to the mate
    # Sequential halving.
    survivors: Int32
    passes_left: Int32
    left_in_pass: Int32
    pass_visits: Int32
    allowed: Annotated[MoveList, (np.uint16, MOVE_ROOM)]  # in the mover's view
    line: Annotated[MoveList, (np.uint16, MOST_PLIES)]  # each move in its mover's view
    # In step with the root's moves.
    root_logits: Annotated[Floats, (np.float32, MOVE_ROOM)]
    noise: Annotated[Floats, (np.float32, MOVE_ROOM)]
    policy: Annotated[Floats, (np.float32, MOVE_ROOM)]  # not normalised
    # The positions up to the root, counted by their keys' low bits.
    seen: Annotated[NDArray[np.uint8], (np.uint8, SEEN_BUCKETS)]


NODE, SLOT = record_dtype(Node), record_dtype(Slot)


class Tree(NamedTuple):
    """One slot's memory."""

    slot: Slot
    nodes: Records[Node]
    moves: MoveList  # each node's legal moves, from its `first_move` on
    logits: Floats  # in step with `moves`
    priors: Floats  # from here to `children`, by branch
    visits: Floats
    means: Floats
    children: NDArray[np.int32]
    trail: Trail


class Trees(NamedTuple):
    """The fields of `Tree`, each with a leading axis for the slot."""

    slots: NDArray[Any]
    nodes: NDArray[Any]
    moves: MoveList
    logits: Floats
    priors: Floats
    visits: Floats
    means: Floats
    children: NDArray[np.int32]
    trails: NDArray[Any]


@pasted
def tree_at(trees: Trees, index: int) -> Tree:
    """A view of one slot's memory."""
    return Tree(
        trees.slots[index],
        trees.nodes[index],
        trees.moves[index],
        trees.logits[index],
        trees.priors[index],
        trees.visits[index],
        trees.means[index],
        trees.children[index],
        trees.trails[index],
    )


@inline
def move_number_of(tree: Tree, node: Node) -> int:
    """As in the SFEN of the node's position."""
    return tree.slot.first_move_number + tree.slot.ply + node.depth


@inline
def first_best(scores: Lanes, places: Lanes) -> int:
    """The lowest place among the lanes with the highest score."""
    beaten = spread(largest(scores))
    return int(-largest(where_greater(beaten, scores, spread(NEVER), spread(0.0) - places)))


@inline
def best_logit(logits: Floats, start: int, n: int) -> int:
    """Which of the `n` logits from `start` on is the largest, counted from 0."""
    best, places, here = spread(NEVER), spread(0.0), lane_numbers()
    for index in range(start, start + n, WIDTH):
        lanes = load(logits, index)
        places, best = where_greater(lanes, best, here, places), maximum(lanes, best)
        here = here + spread(float(WIDTH))
    return first_best(best, places)


@inline
def log_sum_exp(logits: Floats, start: int, n: int, top: float) -> float:
    """`top` is the largest of the logits."""
    sums = spread(0.0)
    for index in range(start, start + n, WIDTH):
        sums = sums + exp(load(logits, index) - spread(top))
    return top + math.log(np.float64(total(sums)))


@inline
def copy_logits(source: Floats, start: int, target: Floats, place: int, n: int) -> None:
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
    """Make sure that the node knows its best untried move, and that move's prior."""
    if node.candidate != UNKNOWN_CANDIDATE:
        return
    node.candidate = best_logit(tree.logits, node.first_move, node.move_count)
    logit = tree.logits[node.first_move + node.candidate]
    if node.branch_count == 0:
        node.log_total = log_sum_exp(tree.logits, node.first_move, node.move_count, logit)
    node.candidate_prior = prior_of(logit, node.log_total)


@inline
def start_node(tree: Tree, parent: int, depth: int) -> Node:
    """The tree's next free node, with no visits. Its board is left as it was."""
    node = tree.nodes[tree.slot.node_count]
    tree.slot.node_count += 1
    node.parent, node.depth, node.proof, node.candidate = parent, depth, OPEN, UNKNOWN_CANDIDATE
    node.visits, node.waiting, node.value_sum, node.tried_prior = 0, 0, 0.0, 0.0
    node.move_count, node.branch_count, node.refuted = 0, 0, 0
    return node


@inline
def open_branches(tree: Tree, node: Node, size: int) -> None:
    """Give a node a new block of `size` branches, all of them padding."""
    first = tree.slot.branches_used
    for index in range(first, first + size, WIDTH):
        store(tree.priors, index, spread(0.0))
        store(tree.visits, index, spread(0.0))
        store(tree.means, index, spread(NEVER))
    node.first_branch, tree.slot.branches_used = first, first + size


@inline
def _widen(tree: Tree, node: Node) -> None:
    """Move a node's branches to a block twice the size."""
    used, old, new = node.branch_count, node.first_branch, tree.slot.branches_used
    open_branches(tree, node, max(WIDTH, 2 * used))
    for index in range(used):
        tree.priors[new + index] = tree.priors[old + index]
        tree.visits[new + index] = tree.visits[old + index]
        tree.means[new + index] = tree.means[old + index]
        tree.children[new + index] = tree.children[old + index]


@inline
def grow(tree: Tree, index: int) -> Node:
    """Make a branch of a node's candidate, and return the new leaf."""
    node = tree.nodes[index]
    rank = node.branch_count
    if rank == 0 or (rank >= WIDTH and rank & rank - 1 == 0):
        _widen(tree, node)
    branch, place = node.first_branch + rank, node.first_move + node.candidate
    tree.priors[branch], tree.means[branch] = node.candidate_prior, 0.0
    tree.children[branch], tree.logits[place] = tree.slot.node_count, NEVER

    leaf = start_node(tree, index, node.depth + 1)
    leaf.rank, leaf.move_index, leaf.move = rank, node.candidate, tree.moves[place]
    play(node.board, leaf.move, leaf.board)
    remember_move(node.history, leaf.move, leaf.history)
    node.branch_count, node.tried_prior = rank + 1, node.tried_prior + node.candidate_prior
    node.candidate = UNKNOWN_CANDIDATE if rank + 1 < node.move_count else NO_CANDIDATE
    return leaf


@inline
def proven_value(proof: int) -> float:
    """For the node's side to move."""
    return 1.0 if proof == WON else 0.0 if proof == LOST else 0.5


@inline
def refresh_branch(tree: Tree, node: Node) -> None:
    """Write the statistics of the branch that leads to a node, its virtual losses included."""
    branch = np.uint32(tree.nodes[np.uint32(node.parent)].first_branch + node.rank)
    tree.visits[branch] = visits = node.visits + node.waiting
    if node.proof in (OPEN, ASKED):
        tree.means[branch] = (node.visits - node.value_sum) / visits
    else:
        tree.means[branch] = 1.0 - proven_value(node.proof)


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
        tree.visits[branch], was_open = node.visits, parent.proof == OPEN
        if node.proof == OPEN:
            tree.means[branch] = 1.0 - node.value_sum / node.visits
        else:
            tree.means[branch] = 1.0 - proven_value(node.proof)
            if newly_proven and was_open and node.proof == LOST:
                parent.proof = WON
            elif newly_proven and was_open and node.proof == WON:
                parent.refuted += 1
                parent.proof = LOST if parent.refuted == parent.move_count else OPEN
        node, value, newly_proven = parent, 1.0 - value, was_open
