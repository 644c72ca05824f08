"""The start and the end of one move's search, and the game's record."""

from typing import Any

import numpy as np

from generator.search import gumbel, puct
from generator.search.chance import uniform
from generator.search.targets import record_policy
from generator.search.tree import (
    LOST,
    OPEN,
    ROOT,
    SEEN_BUCKETS,
    WON,
    Node,
    Rules,
    Tree,
    proven_value,
    start_node,
)
from kifumill_core.jit import inline, routine
from kifumill_core.jit.hashing import mix
from kifumill_core.shogi.board import board_key, oriented, play
from kifumill_core.shogi.board_state import new_board_state, set_state
from kifumill_core.shogi.history import remember_move


@inline
def note_position(tree: Tree) -> None:
    """Enter the root's board in the game's trail."""
    board, step, position = tree.nodes[ROOT].board, tree.trail[tree.seat.ply], new_board_state()
    set_state(board, position)
    step.key, step.in_check = board_key(board), bool(position.checkers)
    tree.seat.seen[step.key & SEEN_BUCKETS - 1] += 1


@routine
def make_move(tree: Tree, move: int) -> None:
    root = tree.nodes[ROOT]
    tree.plies[tree.seat.ply].code = oriented(move, root.board.turn)
    play(root.board, move, root.board)
    remember_move(root.history, move, root.history)
    tree.seat.ply += 1
    note_position(tree)


@inline
def clear_tree(tree: Tree) -> Node:
    """Leave the root alone in the tree, with its board."""
    seat = tree.seat
    seat.node_count, seat.moves_used, seat.branches_used = 0, 0, 0
    seat.random_state = mix(seat.seed, seat.ply)
    return start_node(tree, ROOT, 0)


@routine
def plan_search(tree: Tree, rules: Rules) -> None:
    """Set the budget and draw the noise, once the root's moves are listed."""
    seat = tree.seat
    opening = seat.ply < seat.opening_plies
    seat.full_search = uniform(seat) < rules.full_search_share and not opening
    seat.budget = rules.simulations
    if not seat.full_search:
        seat.budget = 0 if opening else min(rules.fast_simulations, rules.simulations)
    if tree.nodes[ROOT].move_count == 1:
        seat.budget = min(seat.budget, 1)
    if rules.gumbel or opening:
        gumbel.draw_noise(tree, 1.0 if opening else rules.gumbel_noise)


@routine
def play_winning_move(tree: Tree, move: int, model: int) -> None:
    seat = tree.seat
    tree.policy_codes[seat.policy_entries] = oriented(move, tree.nodes[ROOT].board.turn)
    tree.policy_weights[seat.policy_entries] = 1
    seat.policy_entries += 1
    ply = tree.plies[seat.ply]
    ply.policy_count, ply.value, ply.model, ply.full_search = 1, 1.0, model, True
    make_move(tree, move)


@inline
def _search_value(tree: Tree, target: Any) -> float:
    """The mean Q under the target policy. The root's own mean would count each bad move tried."""
    root = tree.nodes[ROOT]
    if root.proof != OPEN:
        return proven_value(root.proof)
    weighted, weights = 0.0, 0.0
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        weight = np.float64(target[tree.nodes[tree.children[branch]].move_index])
        weighted, weights = weighted + weight * tree.means[branch], weights + weight
    return weighted / weights if weights else np.float64(root.value)


@routine
def play_searched_move(tree: Tree, rules: Rules, model: int, target: Any) -> bool:
    """False if the side to move resigns instead."""
    seat, root = tree.seat, tree.nodes[ROOT]
    if root.proof == WON:
        for branch in range(root.first_branch, root.first_branch + root.branch_count):
            if tree.nodes[tree.children[branch]].proof == LOST:
                play_winning_move(tree, tree.nodes[tree.children[branch]].move, model)
                return True
    if rules.gumbel or seat.ply < seat.opening_plies:
        choice = gumbel.conclude(tree, rules, target)
    else:
        choice = puct.conclude(tree, rules, target)
    ply, searched = tree.plies[seat.ply], root.branch_count > 0
    ply.value = _search_value(tree, target) if searched else np.nan
    if ply.value < seat.resign_below:
        return False
    ply.model, ply.full_search = model, seat.full_search and searched
    ply.policy_count = record_policy(tree, target, rules.policy_tail) if ply.full_search else 0
    make_move(tree, tree.moves[choice])
    return True
