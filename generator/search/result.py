"""The end of a search: its move, value and policy go into the slot, for the client to take."""

import numpy as np

from generator.search import gumbel, puct
from generator.search.settings import SettingsRecord
from generator.search.tree import DONE, IDLE, LOST, OPEN, ROOT, WON, Floats, Tree, proven_value
from kifumill_core.jit import inline, routine
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.endings import PLAYING
from kifumill_core.shogi.moves import MoveList


@routine
def conclude_with_win(tree: Tree, move: int) -> None:
    """`move` is proven to win."""
    slot = tree.slot
    for index in range(tree.nodes[ROOT].move_count):
        slot.policy[index] = tree.moves[index] == move
    slot.phase, slot.move, slot.value, slot.proven = DONE, move, 1.0, True


@inline
def _search_value(tree: Tree) -> float:
    """The mean Q under the search's policy. The root's own mean would count each bad move tried."""
    root = tree.nodes[ROOT]
    if root.proof != OPEN:
        return proven_value(root.proof)
    weighted, weights = 0.0, 0.0
    for branch in range(root.first_branch, root.first_branch + root.branch_count):
        weight = np.float64(tree.slot.policy[tree.nodes[tree.children[branch]].move_index])
        weighted, weights = weighted + weight * tree.means[branch], weights + weight
    return weighted / weights if weights else np.float64(root.value)


@inline
def is_searched(tree: Tree, settings: SettingsRecord) -> bool:
    """Whether the budget is spent, the root is proven, or the search may stop early."""
    root = tree.nodes[ROOT]
    if root.visits > tree.slot.budget or root.proof != OPEN:
        return True
    return settings.early_stop and not settings.gumbel and puct.is_settled(tree, settings)


@routine
def conclude(tree: Tree, settings: SettingsRecord) -> None:
    """Give a slot whose tree `is_searched` its result."""
    slot, root = tree.slot, tree.nodes[ROOT]
    if root.proof == WON:
        for branch in range(root.first_branch, root.first_branch + root.branch_count):
            if tree.nodes[tree.children[branch]].proof == LOST:
                conclude_with_win(tree, tree.nodes[tree.children[branch]].move)
                return
    if settings.gumbel or slot.budget == 0:
        choice = gumbel.conclude(tree, settings, slot.policy)
    else:
        choice = puct.conclude(tree, settings, slot.policy)
    slot.phase, slot.move, slot.proven = DONE, tree.moves[choice], False
    slot.value = _search_value(tree) if root.branch_count else np.nan


@routine
def take_result(tree: Tree, codes: MoveList, policy: Floats) -> tuple[int, float, int]:
    """Free a slot that is DONE. Gives its move, its value and the length of its policy.

    The legal moves and their probabilities go into `codes` and `policy`, unless those are empty.
    Moves are in real coordinates. If the game is over at the root, the move is 0.
    """
    slot, root = tree.slot, tree.nodes[ROOT]
    slot.phase = IDLE
    if slot.verdict != PLAYING:
        return 0, slot.value, 0
    count, total = min(root.move_count, len(codes)), 0.0
    for index in range(count):
        total += slot.policy[index]
    for index in range(count):
        codes[index] = oriented(tree.moves[index], root.board.turn)
        policy[index] = slot.policy[index] / total
    return oriented(slot.move, root.board.turn), slot.value, count
