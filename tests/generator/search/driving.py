"""Run the search by hand: a single search, or self-play in one slot."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from generator.evaluators.standin import StandIn
from generator.search.driver import Group
from generator.search.forest import Forest
from generator.search.tree import OPEN, WON
from generator.selfplay.slots import GameSlots
from generator.selfplay.starts import GameStart
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.leaves import HISTORY_OFFSET
from kifumill_core.shogi.notation import START_SFEN, move_from_usi, move_to_usi

MCTX = {"considered_moves": 16, "q_scale": 0.1, "q_rescale": True, "q_span_floor": 0.0}
PLAIN = {"full_search_share": 1.0, "dfpn_nodes": 0, **MCTX}


def started(sfen=START_SFEN, moves=(), seed=0, *, cache=0, max_plies=320, **settings):
    """A forest whose one slot is about to search."""
    forest = Forest(1, SearchSettings(**PLAIN | settings), 320, cache)
    forest.set_root(0, sfen, [move_from_usi(move) for move in moves], max_plies)
    forest.start(0, seed)
    return forest


def search(forest, evaluate=None, model=0):
    """The result, with its move in USI notation."""
    evaluate, group = evaluate or StandIn().evaluate, Group(0, 1)
    while True:
        forest.step(group, model)
        if forest.finished(group):
            result = forest.take_result(0)
            return result._replace(move=move_to_usi(result.move) if result.move else None)
        evaluate(group.leaves, group.rows)


def self_play(sfen=START_SFEN, moves=(), seed=0, *, cache=0, selfplay=None, **settings):
    """One game: gives `game`, its `forest`, and the leaves `asked` by ply."""
    game = unsearched_game("0" * 32, sfen, [move_from_usi(move) for move in moves])
    limits, resign_below = SelfPlaySettings(**selfplay or {}), settings.pop("resign_below", 0.0)
    starts, ended = [GameStart(replace(game, seed=seed), resign_below, 0, limits.max_plies)], []
    slots = GameSlots(
        *(1, 1, SearchSettings(**PLAIN | settings), limits, cache),
        next_start=lambda: starts.pop() if starts else None,
        on_game=ended.append,
    )
    slots.fill(0)
    (group,), network, asked = slots.groups, StandIn(), Counter()
    while slots.has_work():
        slots.step(group, 0, 0)
        network.evaluate(group.leaves, group.rows)
        asked[int(slots.forest.trees.slots["ply"][0])] += group.rows
    return SimpleNamespace(game=ended[0], forest=slots.forest, asked=asked)


def play(*arguments, **options):
    return self_play(*arguments, **options).game


def history(leaves):
    """The first row's moves as policy labels, oldest first."""
    entries = leaves.features[0, HISTORY_OFFSET:].view(np.uint16).tolist()
    return [entry - 1 for entry in reversed(entries) if entry]


def root_visits(forest):
    root = forest.trees.nodes[0, 0]
    visits = forest.trees.visits[0, root["first_branch"] :][: root["branch_count"]]
    return sorted(visits.astype(int).tolist(), reverse=True)


def assert_sound_tree(trees):
    """Slot 0's nodes and branches agree, and no virtual loss is left."""
    nodes = trees.nodes[0, : trees.slots["node_count"][0]]
    assert not nodes["waiting"].any() and nodes["visits"].all()
    assert nodes["branch_count"].sum() == len(nodes) - 1
    for index in np.flatnonzero(nodes["branch_count"]):
        node = nodes[index]
        branches = node["first_branch"] + np.arange(node["branch_count"])
        children = nodes[trees.children[0, branches]]
        assert (children["parent"] == index).all()
        assert (children["depth"] == node["depth"] + 1).all()
        assert np.array_equal(trees.visits[0, branches], children["visits"])
        assert np.array_equal(
            trees.moves[0, node["first_move"] + children["move_index"]], children["move"]
        )
        assert node["refuted"] == (children["proof"] == WON).sum() or node["proof"] == WON
        if node["proof"] == OPEN:
            assert node["visits"] == 1 + children["visits"].sum()
        means = 1 - children["value_sum"] / children["visits"]
        is_open = children["proof"] == OPEN
        assert np.allclose(trees.means[0, branches][is_open], means[is_open], atol=1e-6)
