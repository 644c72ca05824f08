import hashlib
from pathlib import Path

import numpy as np
import pytest

from generator.evaluators.interface import READS_HISTORY
from generator.evaluators.standin import StandIn
from kifumill import Position
from kifumill_core.records.legality import check_game, pack_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import Setup, format_sfen
from tests.games import assert_legal
from tests.generator.search.driving import history, play, search, self_play, started

ROOTS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()
MOST_MOVES = "R8/2K1S1SSk/4B4/9/9/9/9/9/1L1L1L3 b RBGSNLP3g3n17p 1"
both_searches = pytest.mark.parametrize("algorithm", ["gumbel", "puct"])


def flipped(sfen):
    board, hands, turn, number = Position(sfen).setup()
    return format_sfen(Setup(np.where(board, board ^ 16, 0)[::-1], hands[::-1], 1 - turn, number))


@both_searches
def test_a_colour_flipped_position_gives_the_same_game(algorithm):
    for sfen in ROOTS[:6]:
        options = {"algorithm": algorithm, "selfplay": {"max_plies": 40}}
        game, twin = (play(start, **options) for start in (sfen, flipped(sfen)))
        assert np.array_equal(pack_game(game).move_labels, pack_game(twin).move_labels)
        assert np.array_equal(pack_game(game).policy_labels, pack_game(twin).policy_labels)
        assert np.array_equal(game.policy_weights, twin.policy_weights)
        assert np.array_equal(game.search_values, twin.search_values)


@both_searches
def test_a_mate_is_played_out_to_the_end(algorithm):
    mates = [sfen for sfen in ROOTS[:1600] if Position(sfen).find_mate(5)]
    assert len(mates) > 20
    for sfen in mates:
        game = play(sfen, algorithm=algorithm)
        assert (game.ending, game.winner) == ("mate", Position(sfen).turn)
        assert len(game) <= 5 and game.search_values[0] == 1
        assert game.policy(0) == {game.moves[0]: 1}


@both_searches
def test_a_mate_that_only_the_tree_finds_is_played(algorithm):
    options = {
        "leaf_mate_plies": 0,
        "root_mate_plies": 0,
        "simulations": 200,
        "considered_moves": 99,
    }
    game = play("8k/9/6NGP/9/9/9/9/9/K8 b - 1", algorithm=algorithm, **options)
    assert (len(game), game.ending, game.winner) == (1, "mate", "black")


@both_searches
def test_a_move_that_walks_into_mate_is_avoided(algorithm):
    for seed in range(20):
        position = Position("7k1/9/7P1/9/9/9/9/9/K8 w G 1")
        position.push(search(started(position.sfen(), seed=seed, algorithm=algorithm)).move)
        assert position.find_mate(3) is None


@both_searches
def test_the_search_sees_that_a_fourth_check_in_a_cycle_loses(algorithm):
    cycle = ["1e2e", "2a1a", "2e1e", "1a2a"]
    sfen, moves = "8k/9/p8/9/8R/9/9/9/K8 w - 1", ["1a2a", *cycle * 2, *cycle[:2]]

    def longing_to_repeat(leaves, rows):
        labels = leaves.labels[: leaves.offsets[1]]
        leaves.logits[: len(labels)], leaves.values[0] = 3 * (labels == 4 * 81 + 4), 0.5

    plain = {"algorithm": algorithm, "gumbel_noise": 0, "sampled_plies": 0, "dirichlet_weight": 0.0}
    assert search(started(sfen, moves[:3], **plain), longing_to_repeat).move == "2e1e"
    assert search(started(sfen, moves, **plain), longing_to_repeat).move != "2e1e"


@pytest.mark.parametrize(
    ("sfen", "value"),
    [("4k4/4G4/4P4/9/9/9/9/9/4K4 w - 1", 0), ("RBGG1SS2/4K4/PP+P+P5/9/9/9/9/4k4/9 b 10P 1", 1)],
)
def test_a_root_where_the_game_is_over_has_a_value_and_no_move(sfen, value):
    result = search(started(sfen))
    assert (result.move, result.value, len(result.policy)) == (None, value, 0)


def test_games_end_by_each_rule():
    shuffle = ["2h3h", "8b7b", "3h2h", "7b8b"] * 3
    games = {
        (None, "repetition"): play(START_SFEN, shuffle),
        (None, "move_limit"): play(selfplay={"max_plies": 5}),
        ("black", "declaration"): play("RBGG1SS2/4K4/PP+P+P5/9/9/9/9/4k4/9 b 10P 1"),
        ("white", "resign"): play(resign_below=0.9),
    }
    for outcome, game in games.items():
        assert (game.winner, game.ending) == outcome
        check_game(game)


@pytest.mark.slow
@both_searches
@pytest.mark.parametrize("sfen", [MOST_MOVES, flipped(MOST_MOVES), ROOTS[0]])
def test_the_widest_trees_fit(algorithm, sfen):
    options = {"leaf_mate_plies": 0, "root_mate_plies": 0, "considered_moves": 593}
    for simulations in (1, 9, 700):
        selfplay = {"max_plies": 30, "policy_tail": 0.0}
        options |= {"algorithm": algorithm, "simulations": simulations}
        assert_legal(play(sfen, selfplay=selfplay, **options))


@both_searches
@pytest.mark.parametrize("cache", [20_000, 1 << 22])
def test_the_cache_changes_nothing_even_when_it_wraps(algorithm, cache):
    options = {"algorithm": algorithm, "selfplay": {"max_plies": 80}}
    plain, played = play(**options), self_play(cache=cache, **options)
    cached = played.game
    assert played.forest.cache_hits > 20
    assert cached.moves == plain.moves
    assert np.array_equal(cached.policy_weights, plain.policy_weights)


def test_the_cache_is_keyed_by_the_model_and_by_history_if_the_model_reads_it():
    forest, asked = started(cache=1 << 20, simulations=1), []

    def root_is_asked(moves, model):
        position, asked[:] = Position(), []
        for move in moves:
            position.push(move)
        forest.set_root(0, START_SFEN, position.move_codes, 320)
        forest.start(0)
        search(
            forest,
            lambda leaves, rows: (asked.append(history(leaves)), StandIn().evaluate(leaves, rows)),
            model,
        )
        return any(len(path) == len(moves) for path in asked)

    one_way, other_way = ["7g7f", "3c3d", "2g2f"], ["2g2f", "3c3d", "7g7f"]
    assert [root_is_asked(one_way, 1), root_is_asked(other_way, 1)] == [True, False]
    assert root_is_asked(one_way, 2)
    recurrent = 3 | READS_HISTORY
    assert [root_is_asked(way, recurrent) for way in (one_way, other_way, one_way)] == [
        True,
        True,
        False,
    ]


def test_an_entry_from_near_the_move_limit_is_not_used_further_from_it():
    """Its mate search was cut short."""
    forest = started(START_SFEN, ["2h3h", "8b7b", "3h2h", "7b8b"], cache=1 << 20, max_plies=6)
    search(forest)
    hits = forest.cache_hits
    forest.set_root(0, START_SFEN, [], 6)
    forest.start(0)
    search(forest)
    assert forest.cache_hits == hits


def test_cutting_the_tail_loses_no_more_than_is_allowed():
    shorter = 0
    for sfen in ROOTS[:40]:
        whole, cut = (
            play(sfen, selfplay={"policy_tail": t, "max_plies": 1}).policy(0) for t in (0.0, 0.02)
        )
        assert sum(share for move, share in whole.items() if move not in cut) <= 0.021
        shorter += len(cut) < 0.8 * len(whole)
    assert shorter > 20


def test_fast_moves_get_the_small_budget_and_no_policy_target():
    kinds = set()
    for seed in range(30):
        budgets = {"simulations": 20, "fast_simulations": 4, "full_search_share": 0.5}
        played = self_play(seed=seed, selfplay={"max_plies": 30}, **budgets)
        game = played.game
        kinds.add((bool(game.full_search[0]), played.asked[0] - 1, bool(game.policy(0))))
    assert kinds == {(True, 20, True), (False, 4, False)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "simulations", "signature"),
    [("gumbel", 32, "d0707e94f83e70fa"), ("puct", 100, "0ba88e122466223e")],
)
def test_signature(algorithm, simulations, signature):
    """A change that is only for speed leaves these as they are."""
    digest = hashlib.sha256()
    for seed, sfen in enumerate([START_SFEN, *ROOTS[:7]]):
        options = {"algorithm": algorithm, "simulations": simulations, "considered_moves": 16}
        game = play(sfen, seed=seed, cache=1 << 20, **options)
        digest.update(
            game.move_codes.tobytes() + game.policy_codes.tobytes() + game.ending.encode()
        )
    assert digest.hexdigest()[:16] == signature
