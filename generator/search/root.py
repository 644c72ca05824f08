"""The question that a client puts to the search: a position with its history, and a budget."""

from generator.search.tree import NO_PROOF, NOTHING_KEPT, ROOT, SEEN_BUCKETS, STARTED, Tree
from kifumill_core.jit import inline, routine
from kifumill_core.shogi.board import Board, board_key, copy_board, play
from kifumill_core.shogi.board_state import new_board_state, set_state
from kifumill_core.shogi.history import forget_moves, remember_move


@inline
def _note_position(tree: Tree) -> None:
    """Enter the root's board in the trail, for the repetition rule."""
    board, step, position = tree.nodes[ROOT].board, tree.trail[tree.slot.ply], new_board_state()
    set_state(board, position)
    step.key, step.in_check = board_key(board), bool(position.checkers)
    tree.slot.seen[step.key & SEEN_BUCKETS - 1] += 1
    if tree.slot.seen[step.key & SEEN_BUCKETS - 1] >= 3:
        occurrences = 0
        for ply in range(tree.slot.ply, -1, -2):
            occurrences += tree.trail[ply].key == step.key
        tree.slot.has_threefold |= occurrences >= 3


@inline
def _child_after(tree: Tree, index: int, move: int) -> int:
    node = tree.nodes[index]
    for branch in range(node.first_branch, node.first_branch + node.branch_count):
        if tree.nodes[tree.children[branch]].move == move:
            return tree.children[branch]
    return NOTHING_KEPT


@routine
def set_root(tree: Tree, board: Board, move_number: int, last_ply: int) -> None:
    """Start from a position with no history, in a game that is drawn after `last_ply` moves."""
    copy_board(board, tree.nodes[ROOT].board)
    forget_moves(tree.nodes[ROOT].history)
    tree.slot.ply, tree.slot.first_move_number, tree.slot.last_ply = 0, move_number, last_ply
    tree.slot.proof_ply, tree.slot.has_threefold = NO_PROOF, False
    tree.slot.kept, tree.slot.recalls = NOTHING_KEPT, False
    for bucket in range(SEEN_BUCKETS):
        tree.slot.seen[bucket] = 0
    _note_position(tree)


@routine
def advance_root(tree: Tree, move: int) -> None:
    """Move the root on by a legal move in the mover's view. The old root becomes history."""
    root = tree.nodes[ROOT]
    if tree.slot.ply == tree.slot.proof_ply and move != tree.slot.line[0]:
        tree.slot.proof_ply = NO_PROOF
    if tree.slot.kept != NOTHING_KEPT:
        tree.slot.kept = _child_after(tree, tree.slot.kept, move)
    play(root.board, move, root.board)
    remember_move(root.history, move, root.history)
    tree.slot.ply += 1
    _note_position(tree)


@inline
def start_search(tree: Tree, budget: int, explores: bool) -> None:
    """Ask for a search of the root. The tree must have room for `budget` simulations."""
    tree.slot.phase, tree.slot.budget, tree.slot.explores = STARTED, budget, explores
    tree.slot.allowed_count, tree.slot.solving = 0, False
