"""The compiled game loop: choose a move's budget, search, then resign or play and record it."""

from typing import Protocol

from generator.search.cache import Cache
from generator.search.chance import seed_draws, uniform
from generator.search.lookahead import look_ahead
from generator.search.root import advance_root, start_search
from generator.search.root_mates import Solvers, hold_out, solver_at
from generator.search.settings import SettingsRecord
from generator.search.stepping import ask_network, run_search, take_answer
from generator.search.tree import (
    DONE,
    EVALUATING,
    IDLE,
    MOVE_ROOM,
    ROOT,
    Floats,
    Tree,
    Trees,
    tree_at,
)
from generator.selfplay.record import POLICY_ROOM, GameRecord, GameRecords, GameState, record_at
from generator.selfplay.targets import write_target
from kifumill_core.jit import inline, kernel, routine
from kifumill_core.jit.records import Float64, Int64, Records
from kifumill_core.shogi.board import oriented
from kifumill_core.shogi.board_state import new_board_state
from kifumill_core.shogi.endings import PLAYING, RESIGNED
from kifumill_core.shogi.leaves import Leaves


class PlaySettings(Protocol):
    """The search and self-play settings of the same names."""

    simulations: Int64
    fast_simulations: Int64
    full_search_share: Float64
    policy_tail: Float64


@inline
def _start_move(tree: Tree, game: GameState, play: PlaySettings) -> None:
    seed_draws(tree.slot, game.seed)
    full = uniform(tree.slot) < play.full_search_share
    if tree.slot.ply < game.opening_plies:
        start_search(tree, 0, False)
    else:
        fast = min(play.fast_simulations, play.simulations)
        start_search(tree, play.simulations if full else fast, full)


@routine
def _play_move(tree: Tree, record: GameRecord, play: PlaySettings, model: int) -> None:
    """Act on a search's result: make its move, or give the game its verdict."""
    slot, root, game = tree.slot, tree.nodes[ROOT], record.state
    slot.phase, game.verdict = IDLE, slot.verdict
    if game.verdict == PLAYING and slot.value < game.resign_below and not slot.proven:
        game.verdict = RESIGNED
    if game.verdict != PLAYING:
        return
    ply, first = record.plies[slot.ply], game.policy_entries
    ply.code, ply.value, ply.model = oriented(slot.move, root.board.turn), slot.value, model
    ply.full_search, ply.policy_count = slot.proven or slot.explores, 0
    codes, weights = record.policy_codes[first:], record.policy_weights[first:]
    if slot.proven:
        codes[0], weights[0], ply.policy_count = ply.code, 1, 1
    elif slot.explores:
        ply.policy_count = write_target(
            tree.moves,
            slot.policy,
            root.move_count,
            root.board.turn,
            play.policy_tail,
            codes,
            weights,
        )
    game.policy_entries += ply.policy_count
    game.moves_played += 1
    advance_root(tree, slot.move)


@kernel
def step_games(
    trees: Trees,
    solvers: Solvers,
    settings: Records[SettingsRecord],
    exploration: Floats,
    cache: Cache,
    records: GameRecords,
    play: Records[PlaySettings],
    leaves: Leaves,
    model: int,
    first_row: int,
    first: int,
    end: int,
    rows: int,
) -> tuple[int, int]:
    """Play on in slots `first` to `end` until each needs the network, as `step_searches` does.

    Stops at a slot that needs Python, because its game is over or its policy buffer is full. Gives
    that slot, or `end`, and the rows written so far, which begin at `rows`.
    """
    position = new_board_state()
    for index in range(first, end):
        look_ahead(trees, index, end)
        tree, solver, game = tree_at(trees, index), solver_at(solvers, index), records.states[index]
        if not game.in_play:
            continue
        if tree.slot.phase == EVALUATING:
            take_answer(tree, settings[0], cache, leaves, model, first_row)
        while True:
            # A mate by df-pn is played out within one step, so no saved game needs its proof.
            if tree.slot.phase == IDLE and not hold_out(tree):
                _start_move(tree, game, play[0])
            run_search(tree, solver, settings[0], exploration, cache, model, position)
            if tree.slot.phase != DONE:
                break
            _play_move(tree, record_at(records, index), play[0], model)
            if game.verdict != PLAYING or game.policy_entries > POLICY_ROOM - MOVE_ROOM:
                return index, rows
        if tree.slot.phase == EVALUATING:
            ask_network(tree, position, leaves, rows, model)
            rows += 1
    return end, rows
