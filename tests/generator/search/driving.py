"""Run one seat of a forest by hand."""

from dataclasses import replace

import numpy as np

from generator.evaluators.standin import StandIn
from generator.search.forest import Forest, Group
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.leaves import HISTORY_OFFSET
from kifumill_core.shogi.notation import START_SFEN, move_from_usi

PLAIN = {"full_search_share": 1.0, "q_scale": 0.1, "q_rescale": True}


def seated(sfen=START_SFEN, moves=(), seed=0, *, cache=0, single=True, selfplay=None, **search):
    resign_below = search.pop("resign_below", 0.0)
    settings = SearchSettings(**PLAIN | search), SelfPlaySettings(**selfplay or {})
    forest = Forest(1, *settings, cache, single_moves=single)
    game = unsearched_game("0" * 32, sfen, [move_from_usi(move) for move in moves])
    forest.seat(0, replace(game, seed=seed), resign_below)
    return forest


def play(forest, evaluate=None, model=0):
    """The game after the seat's single move, or at its end."""
    evaluate, group, stopped = evaluate or StandIn().evaluate, Group(0, 1), []
    while True:
        forest.step(group, lambda seat: stopped.append(forest.vacate(seat)), model)
        if stopped:
            return stopped[0]
        evaluate(group.leaves, group.rows)


def history(leaves):
    """The first row's moves as policy labels, oldest first."""
    entries = leaves.features[0, HISTORY_OFFSET:].view(np.uint16).tolist()
    return [entry - 1 for entry in reversed(entries) if entry]


def root_visits(forest):
    root = forest.trees.nodes[0, 0]
    visits = forest.trees.visits[0, root["first_branch"] :][: root["branch_count"]]
    return sorted(visits.astype(int).tolist(), reverse=True)
