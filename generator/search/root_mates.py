"""The root's search for a mate: the exact one at once, and df-pn a slice at each step.

A slot goes on giving leaves while its solver works, and concludes only once both are done. A mate
then overrules the tree, so the result does not depend on how the work was sliced. The solver keeps
its proof, and the attacker's later moves are read from it, whatever the defender does.
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from generator.search.result import conclude_with_win
from generator.search.settings import SettingsRecord
from generator.search.tree import DONE, NO_PROOF, ROOT, Tree
from kifumill_core.jit import inline, pasted, routine
from kifumill_core.shogi.board_state import BoardState
from kifumill_core.shogi.dfpn import (
    MATE,
    SOLVING,
    Solver,
    follow_proof,
    go_on_solving,
    start_solving,
)
from kifumill_core.shogi.mate import find_mate

SLICE = 32
"""Nodes of df-pn for each step of a slot that also gives a leaf."""
WAITING_SLICE = 128
"""The same for a slot whose tree is finished."""


class Solvers(NamedTuple):
    """The fields of `Solver`, each with a leading axis for the slot."""

    progress: Any
    frames: Any
    children: Any
    entries: Any
    places: NDArray[Any]
    barred: NDArray[Any]


@pasted
def solver_at(solvers: Solvers, index: int) -> Solver:
    """A view of one slot's solver."""
    return Solver(
        solvers.progress[index],
        solvers.frames[index],
        solvers.children[index],
        solvers.entries[index],
        solvers.places[index],
        solvers.barred[index],
    )


@routine
def _play_from_proof(tree: Tree, solver: Solver) -> bool:
    """Conclude with the proof's move. False if it has none for the root."""
    slot = tree.slot
    slot.line_length = follow_proof(solver, tree.nodes[ROOT].board, slot.line)
    if slot.line_length:
        slot.proof_ply = slot.ply
        conclude_with_win(tree, slot.line[0])
    return slot.line_length > 0


@routine
def begin_solving(tree: Tree, solver: Solver, settings: SettingsRecord) -> None:
    """Set df-pn to work on the root, in place of any proof that it held."""
    slot, board = tree.slot, tree.nodes[ROOT].board
    slot.proof_ply, slot.solved_from = NO_PROOF, slot.ply
    history = slot.ply if slot.has_threefold else 0  # reading it costs its length squared
    plies = min(settings.dfpn_plies, slot.last_ply - slot.ply)
    start_solving(solver, board, tree.trail, history, plies, settings.dfpn_nodes)


@routine
def solve_on(tree: Tree, solver: Solver, nodes: int) -> None:
    """Give a slot that is `solving` up to `nodes` more. It is DONE if they find a mate."""
    status = go_on_solving(solver, nodes)
    tree.slot.solving = status == SOLVING
    if status == MATE:
        _play_from_proof(tree, solver)


@routine
def seek_mate(tree: Tree, solver: Solver, settings: SettingsRecord, position: BoardState) -> None:
    """Begin to look for a mate at the root, which is in `position` and has its moves listed.

    The slot is then DONE if it has one, and `solving` if df-pn needs more time.
    """
    slot = tree.slot
    if slot.allowed_count:
        return
    if slot.ply == slot.proof_ply + 2 and _play_from_proof(tree, solver):
        return
    plies_left = slot.last_ply - slot.ply
    exact = min(max(settings.leaf_mate_plies, settings.root_mate_plies), plies_left)
    mate = find_mate(position, exact)
    if mate:
        conclude_with_win(tree, mate)
    elif settings.dfpn_nodes and min(settings.dfpn_plies, plies_left) > exact:
        if not slot.recalls:
            begin_solving(tree, solver, settings)
        solve_on(tree, solver, SLICE)
    slot.recalls = False


@inline
def hold_out(tree: Tree) -> bool:
    """If the last move was a proof's, conclude with that proof's longest defence."""
    slot = tree.slot
    if slot.ply != slot.proof_ply + 1 or slot.line_length < 2:
        return False
    slot.phase, slot.move, slot.value, slot.proven = DONE, slot.line[1], 0.0, True
    return True
