"""AlphaZero's PUCT search."""

import math

import numpy as np

from generator.search.chance import log_gamma_draw, uniform
from generator.search.settings import SettingsRecord
from generator.search.tree import (
    NEVER,
    NO_CANDIDATE,
    ROOT,
    WON,
    Floats,
    Node,
    Tree,
    best_logit,
    find_candidate,
    first_best,
    log_sum_exp,
    prior_of,
)
from kifumill_core.jit import inline, signed
from kifumill_core.jit.lanes import (
    WIDTH,
    lane_numbers,
    largest,
    load,
    maximum,
    spread,
    store,
    where_greater,
)


@inline
def prepare_root(tree: Tree, settings: SettingsRecord) -> None:
    """Mix Dirichlet noise into the priors."""
    slot, n = tree.slot, tree.nodes[ROOT].move_count
    if not slot.explores or settings.dirichlet_weight == 0:
        return
    store(slot.noise, (n - 1) // WIDTH * WIDTH, spread(NEVER))
    for index in range(n):
        slot.noise[index] = log_gamma_draw(slot, settings.dirichlet_alpha)
    noise_total = log_sum_exp(slot.noise, 0, n, slot.noise[best_logit(slot.noise, 0, n)])
    log_total = log_sum_exp(tree.logits, 0, n, tree.logits[best_logit(tree.logits, 0, n)])
    for index in range(n):
        prior = (1 - settings.dirichlet_weight) * prior_of(tree.logits[index], log_total)
        noise = settings.dirichlet_weight * prior_of(slot.noise[index], noise_total)
        tree.logits[index] = math.log(prior + noise)


@inline
def choose(tree: Tree, node: Node, settings: SettingsRecord, exploration: Floats) -> int:
    """The rank of a branch, or the node's branch count for its candidate.

    `exploration` holds c(N) x sqrt(N) by the node's visits N.
    """
    find_candidate(tree, node)
    if node.branch_count == 0:
        return 0
    weight = exploration[np.uint32(node.visits)]
    best, places, here = spread(NEVER), spread(0.0), lane_numbers()
    for branch in range(node.first_branch, node.first_branch + node.branch_count, WIDTH):
        bonus = (
            spread(weight) * load(tree.priors, branch) / (spread(1.0) + load(tree.visits, branch))
        )
        scores = load(tree.means, branch) + bonus
        places, best = where_greater(scores, best, here, places), maximum(scores, best)
        here = here + spread(float(WIDTH))
    if node.candidate != NO_CANDIDATE:
        # At the root the noise is there to be tried, so untried moves are not marked down.
        caution = settings.fpu_reduction * math.sqrt(node.tried_prior) if node.depth else 0.0
        if node.value_sum / node.visits - caution + weight * node.candidate_prior > largest(best):
            return node.branch_count
    return first_best(best, places)


@inline
def _most_visited(tree: Tree) -> tuple[int, int]:
    """Among the root's branches that are not proven to lose: the leader, and its lead in visits."""
    root = tree.nodes[ROOT]
    leader, most, second = signed(root.first_branch), 0, 0
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        child = tree.nodes[tree.children[branch]]
        visits = 0 if child.proof == WON else signed(child.visits)
        if visits > most:
            leader = branch
        most, second = max(most, visits), max(second, min(most, visits))
    return leader, most - second


@inline
def is_settled(tree: Tree, settings: SettingsRecord) -> bool:
    """Whether the rest of the budget could not give another move the most visits."""
    visits = tree.nodes[ROOT].visits
    left = tree.slot.budget + 1 - visits
    if left >= visits or tree.slot.ply < settings.sampled_plies:
        return False
    return _most_visited(tree)[1] > left


@inline
def conclude(tree: Tree, settings: SettingsRecord, target: Floats) -> int:
    """Fill `target` with the visit counts. Gives the index of the move to play."""
    root, sampling = tree.nodes[ROOT], tree.slot.ply < settings.sampled_plies
    for index in range(root.move_count):
        target[index] = 0.0
    choice, best = best_logit(tree.logits, 0, root.move_count), NEVER
    leader, lead = _most_visited(tree)
    least_mean = tree.means[leader] - settings.sampling_cutoff
    second = tree.visits[leader] - lead
    is_close = tree.visits[leader] < second * settings.close_call_ratio
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        child, visits = tree.nodes[tree.children[branch]], np.float64(tree.visits[branch])
        target[child.move_index] = visits
        score = visits + tree.means[branch]
        if sampling:  # the largest weight / (an exponential variate) is a draw by the weights
            weight = visits ** (1 / settings.sampling_temperature)
            score = weight * (tree.means[branch] >= least_mean) / -math.log(uniform(tree.slot))
        elif is_close:
            score = visits * (visits >= second) / -math.log(uniform(tree.slot))
        score = -1 / (1 + visits) if child.proof == WON else score
        if score > best:
            choice, best = signed(child.move_index), score
    return choice
