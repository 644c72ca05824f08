"""Gumbel search (Danihelka et al., 2022), choice for choice as in mctx.

Each `choose` gives the rank of a branch, or the node's branch count for its candidate.
"""

import math

import numpy as np

from generator.search.chance import gumbel
from generator.search.settings import SettingsRecord
from generator.search.tree import (
    NEVER,
    NO_CANDIDATE,
    ROOT,
    WON,
    Floats,
    Node,
    Slot,
    Tree,
    best_logit,
    copy_logits,
    find_candidate,
    log_sum_exp,
    prior_of,
)
from kifumill_core.jit import inline, signed
from kifumill_core.jit.lanes import WIDTH, exp, load, spread, store

_NARROWEST_SPAN = 1e-8


@inline
def draw_noise(tree: Tree, scale: float) -> None:
    """Give each root move its Gumbel variate, times `scale`."""
    for index in range(tree.nodes[ROOT].move_count):
        tree.slot.noise[index] = scale * gumbel(tree.slot)


@inline
def prepare_root(tree: Tree, settings: SettingsRecord) -> None:
    """Add the noise to the logits, so that candidates come in the order of g + logit."""
    slot, root = tree.slot, tree.nodes[ROOT]
    top = tree.logits[best_logit(tree.logits, 0, root.move_count)]
    root.log_total = log_sum_exp(tree.logits, 0, root.move_count, top)
    for index in range(root.move_count):
        tree.logits[index] += slot.noise[index]
    slot.survivors = 2 * min(settings.considered_moves, root.move_count)  # halved before first use
    slot.passes_left, slot.left_in_pass, slot.pass_visits = 0, 0, -1


@inline
def _weigh(tree: Tree, node: Node, settings: SettingsRecord) -> tuple[float, float]:
    """The Q of an untried move, and the factor that makes sigma of any Q.

    Sigma is only ever compared within a node, so its offset does not matter.
    """
    weighted, priors, most_visits, low, high = 0.0, 0.0, 0.0, 1.0, 0.0
    for branch in range(node.first_branch, node.first_branch + node.branch_count):
        prior, mean = np.float64(tree.priors[branch]), np.float64(tree.means[branch])
        weighted, priors = weighted + prior * mean, priors + prior
        most_visits, low, high = (
            max(most_visits, tree.visits[branch]),
            min(low, mean),
            max(high, mean),
        )
    untried = (node.value + (node.visits - 1) * weighted / max(priors, 1e-300)) / node.visits
    factor = (settings.q_visit_offset + most_visits) * settings.q_scale
    if settings.q_rescale:
        span = max(high, untried) - min(low, untried)
        factor /= max(span, settings.q_span_floor, _NARROWEST_SPAN)
    return untried, factor


@inline
def _next_pass_visits(slot: Slot, considered: int) -> int:
    """Step the halving schedule: the next simulation goes to a move with this many visits."""
    if slot.left_in_pass == 0:
        if slot.passes_left == 0:
            slot.survivors = min(considered, max(2, slot.survivors // 2))
            rounds = 1
            while 1 << rounds < considered:
                rounds += 1
            slot.passes_left = max(1, slot.budget // (rounds * slot.survivors))
        slot.passes_left -= 1
        slot.left_in_pass = slot.survivors
        slot.pass_visits += 1
    slot.left_in_pass -= 1
    return slot.pass_visits


@inline
def _root_score(tree: Tree, branch: int, factor: float) -> float:
    index = tree.nodes[tree.children[branch]].move_index
    return tree.slot.noise[index] + tree.slot.root_logits[index] + factor * tree.means[branch]


@inline
def choose_at_root(tree: Tree, settings: SettingsRecord) -> int:
    """The move that sequential halving visits next."""
    root = tree.nodes[ROOT]
    wanted = _next_pass_visits(tree.slot, min(settings.considered_moves, root.move_count))
    if wanted == 0:
        root.candidate = best_logit(tree.logits, 0, root.move_count)
        root.candidate_prior = prior_of(tree.slot.root_logits[root.candidate], root.log_total)
        return root.branch_count
    _, factor = _weigh(tree, root, settings)
    choice, best = 0, NEVER
    for rank in range(root.branch_count):
        if tree.visits[root.first_branch + rank] == wanted:
            score = _root_score(tree, root.first_branch + rank, factor)
            if score > best:
                choice, best = rank, score
    return choice


@inline
def choose(tree: Tree, node: Node, settings: SettingsRecord, weights: Floats) -> int:
    """The move whose share of the visits lags furthest behind the improved policy."""
    find_candidate(tree, node)
    count, first = node.branch_count, node.first_branch
    if count == 0:
        return 0
    untried, factor = _weigh(tree, node, settings)
    top = untried if node.candidate != NO_CANDIDATE else 0.0
    for rank in range(count):
        top = max(top, tree.means[first + rank])
    weights_sum = candidate_weight = 0.0
    if node.candidate != NO_CANDIDATE:
        boost = math.exp(factor * (untried - top))
        weights_sum = boost * max(1.0 - node.tried_prior, node.candidate_prior)
        candidate_weight = boost * node.candidate_prior
    for rank in range(0, count, WIDTH):
        sigma = spread(factor) * (load(tree.means, first + rank) - spread(top))
        store(weights, rank, load(tree.priors, first + rank) * exp(sigma))
    for rank in range(count):
        weights_sum += weights[rank]
    choice, best = signed(count), candidate_weight / weights_sum if candidate_weight else NEVER
    for rank in range(count):
        lag = weights[rank] / weights_sum - tree.visits[first + rank] / node.visits
        if lag > best:
            choice, best = rank, lag
    return choice


@inline
def conclude(tree: Tree, settings: SettingsRecord, target: Floats) -> int:
    """Fill `target` with the improved policy, unnormalised. Gives the index of the move to play."""
    root = tree.nodes[ROOT]
    untried, factor = _weigh(tree, root, settings)
    copy_logits(tree.slot.root_logits, 0, target, 0, root.move_count)
    choice, best, best_standing = best_logit(tree.logits, 0, root.move_count), NEVER, -1.0
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        child = tree.nodes[tree.children[branch]]
        target[child.move_index] += factor * (tree.means[branch] - untried)
        # The best survivor, unless it is proven to lose and another is not.
        standing = 0.0 if child.proof == WON else np.float64(tree.visits[branch])
        score = _root_score(tree, branch, factor)
        if standing > best_standing or (standing == best_standing and score > best):
            choice, best, best_standing = signed(child.move_index), score, standing
    top = target[best_logit(target, 0, root.move_count)]
    for index in range(0, root.move_count, WIDTH):
        store(target, index, exp(load(target, index) - spread(top)))
    return choice
