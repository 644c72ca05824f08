import random

import pytest

from generator.evaluators.standin import StandIn
from generator.search.driver import Group
from generator.search.forest import Forest
from generator.selfplay.loop import SelfPlay
from kifumill import Position
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.records.game import Opening
from kifumill_core.shogi.dfpn import MATE, OUT_OF_NODES
from kifumill_core.shogi.mate_search import MateSearch
from tests.games import assert_legal
from tests.generator.search.driving import play, search, started
from tests.generator.search.test_play import ROOTS


def roots_with(status, nodes, count=2000):
    """Those with no mate in 5, by SFEN: the nodes that df-pn took."""
    solver, found = MateSearch(31, nodes), {}
    for position in map(Position, ROOTS[:count]):
        if not position.find_mate(5) and solver.solve(position.boards, position.trail()) == status:
            found[position.sfen()] = solver.nodes_used
    return found


@pytest.fixture(scope="module")
def mates():
    found = roots_with(MATE, 3000)
    assert len(found) > 10 and max(found.values()) > 1000
    return found


@pytest.fixture(scope="module")
def hard():
    return next(iter(roots_with(OUT_OF_NODES, 300_000, 40)))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["gumbel", "puct"])
def test_a_long_mate_is_played_to_its_end_even_by_a_side_that_may_resign(mates, algorithm):
    for sfen, nodes in mates.items():
        game = play(sfen, algorithm=algorithm, simulations=4, dfpn_nodes=nodes, resign_below=0.2)
        assert (game.ending, game.winner) == ("mate", Position(sfen).turn)
        assert game.search_values.tolist() == [1, 0] * (len(game) // 2) + [1]
        assert all(game.policy(ply) == {move: 1} for ply, move in enumerate(game.moves))
        assert_legal(game)


def test_the_budget_and_the_depth_are_kept(mates):
    for sfen, nodes in mates.items():
        assert search(started(sfen, simulations=1, dfpn_nodes=nodes - 1)).value < 1
        assert search(started(sfen, simulations=1, dfpn_nodes=nodes, dfpn_plies=5)).value < 1


def test_the_proof_answers_any_defence_without_the_network(mates):
    rng = random.Random(0)
    for sfen, nodes in [*mates.items()] * 3:
        forest, position = started(sfen, dfpn_nodes=nodes), Position(sfen)
        position.push(search(forest).move)
        while position.legal_moves():
            position.push(rng.choice(position.legal_moves()))
            forest.advance(0, position.move_codes[-2:])
            forest.start(0)
            position.push(search(forest, lambda *_: pytest.fail("it was asked")).move)
        assert position.outcome() == (Position(sfen).turn, "mate")


def test_a_game_that_changes_slots_finds_its_proof_again(mates):
    rng = random.Random(0)
    for sfen, nodes in mates.items():
        forest, position = started(sfen, simulations=1, dfpn_nodes=nodes), Position(sfen)
        position.push(search(forest).move)
        forest.advance(0, position.move_codes)
        assert forest.proof_origin(0) == 0
        position.push(rng.choice(position.legal_moves()))
        forest.set_root(0, sfen, [], 320)
        assert forest.proof_origin(0) is None
        forest.recall_proof(0)
        forest.advance(0, position.move_codes)
        forest.start(0)
        assert search(forest).value == 1
        assert position.find_mate(5) or forest.proof_origin(0) == 0


def test_no_mate_is_claimed_beyond_the_move_limit(mates):
    endings = set()
    for sfen in mates:
        for limit in (6, 7, 9):
            game = play(sfen, simulations=1, dfpn_nodes=3000, selfplay={"max_plies": limit})
            assert game.search_values[0] < 1 or (game.ending == "mate" and limit > 6)
            endings.add((limit, game.search_values[0] == 1))
    assert {(7, True), (7, False)} <= endings


def test_a_check_that_would_repeat_a_fourth_time_is_no_way_to_mate():
    sfen = "8k/9/6G2/9/6R2/9/9/9/K8 b - 1"
    line = play(sfen, dfpn_nodes=3000).moves
    back = [move[2:4] + move[:2] for move in line[:2]]
    cycle = [*line[:2], *back]
    options = {"dfpn_nodes": 3000, "simulations": 1}
    assert search(started(sfen, cycle, **options))[:2] == (line[0], 1)
    # The position after the first check has then occurred three times.
    repeated = [line[1], *back, *cycle * 2]
    position = Position(sfen)
    position.push(line[0])
    assert search(started(position.sfen(), repeated, **options))[:2] != (line[0], 1)


def test_the_other_slots_go_on_while_one_solves(hard):
    forest, group = Forest(2, SearchSettings(dfpn_nodes=300_000), 320, 0), Group(0, 2)
    for slot, sfen in enumerate([hard, Position().sfen()]):
        forest.set_root(slot, sfen, [], 320)
        forest.start(slot)
    steps = 0
    while not forest.finished(group):
        forest.step(group, 0)
        StandIn().evaluate(group.leaves, group.rows)
        steps += 1
    assert (forest.finished(group), steps) == ([1], 34)
    assert 290_000 < forest.memory[1].progress["nodes_left"][0, 0] < 300_000
    forest.hurry(0)
    forest.step(group, 0)
    assert forest.finished(group) == [0, 1]


def self_play(roots, nodes, count, on_game, max_plies=20, **worker):
    selfplay = SelfPlaySettings(max_plies=max_plies, false_resignations=0, random_plies=0)
    settings = SearchSettings(simulations=4, dfpn_nodes=nodes), selfplay, WorkerSettings(**worker)
    openings = [Opening(sfen, ()) for sfen in roots]
    options = {"name": "", "seed": 1, "on_game": on_game, "openings": openings, "games": count}
    return SelfPlay(*settings, StandIn(), 0, **options)


def test_games_do_not_depend_on_threads_batches_or_the_cache(mates):
    runs = []
    for worker in ({"batch_size": 1, "cache_mb": 0}, {"threads": 3, "batch_size": 7}):
        games = []
        running = self_play([*mates, *ROOTS[:20]], 3000, 30, games.append, **worker)
        running.start()
        assert running.wait(120)
        runs.append({game.seed: (game.moves, game.search_values.tolist()) for game in games})
    assert runs[0] == runs[1]


def test_play_stops_in_the_middle_of_a_mate_search(hard):
    running = self_play([hard], 10**7, 1, None, games=2)
    running.start()
    while running.stats().evaluations < 2:
        assert not running.wait(0.001)
    running.stop()
    assert running.stats().positions == 0
