import numpy as np
import pytest

from generator.evaluators.lineup import Lineup
from generator.evaluators.standin import StandIn
from generator.search.driver import Driver
from generator.search.lone_tree import LoneTree
from generator.search.settings import at_full_strength
from kifumill import Position
from kifumill_core.config.play import SearchSettings
from kifumill_core.shogi.notation import move_to_usi
from tests.generator.search.driving import assert_sound_tree, search, started
from tests.generator.search.test_play import ROOTS

SETTINGS = at_full_strength(SearchSettings(algorithm="puct"))


class Recorded(StandIn):
    def __init__(self):
        super().__init__()
        self.batches = []

    def evaluate(self, leaves, rows):
        self.batches.append([row.tobytes() for row in leaves.features[:rows]])
        super().evaluate(leaves, rows)


class Client:
    def __init__(self, tree):
        self.groups, self.step, self.has_work = tree.groups, tree.step, lambda: not tree.is_done


def think(tree, position, simulations, rows=64, **options):
    network = Recorded()
    tree.start(
        position, simulations, **{"gumbel": False, "dfpn_nodes": 0, "early_stop": False} | options
    )
    driver = Driver([Client(tree)], Lineup(network), rows)
    driver.start()
    assert driver.wait(300)
    return tree.take_result(), network.batches


def test_with_one_leaf_a_batch_it_is_the_search_of_self_play():
    result, _ = think(LoneTree(SETTINGS, 1 << 24, 0, 1, 1), Position(), 500)
    plain = {"algorithm": "puct", "dirichlet_weight": 0.0, "sampled_plies": 0}
    assert np.array_equal(result.policy, search(started(simulations=500, **plain)).policy)


def test_batches_fill_with_leaves_that_differ_and_the_budget_is_exact():
    tree = LoneTree(SETTINGS, 1 << 26, 0, 3, 64)
    _, batches = think(tree, Position(), 8000)
    leaves = [leaf for batch in batches for leaf in batch]
    assert tree.visits == 8000 and len(set(leaves)) == len(leaves) > 7900
    assert len(batches[5]) < 8 and {len(batch) for batch in batches[-40:-3]} == {64}
    assert_sound_tree(tree.trees)


@pytest.mark.slow
def test_proofs_and_the_kept_tree_stay_sound_through_endgames():
    tree, kept = LoneTree(SETTINGS, 1 << 26, 1 << 20, 3, 64), 0
    for sfen in [each for each in ROOTS[:400] if Position(each).in_check()][:10]:
        position = Position(sfen)
        while len(position.move_codes) < 4 and not position.outcome():
            result, _ = think(tree, position, 2000)
            if result.value < 1:
                assert_sound_tree(tree.trees)
            position.push_code(result.move)
            kept += tree.kept > 100
    assert kept > 5


def test_the_tree_keeps_to_its_size_and_another_game_starts_afresh():
    tree = LoneTree(SETTINGS, 1 << 20, 0, 1, 16)
    think(tree, Position(), None)
    assert 1 <= tree.fill < 1.05 and tree.visits > 1000
    think(tree, Position(ROOTS[0]), 10)
    assert (tree.kept, tree.visits) == (0, 10)


def test_a_mate_by_df_pn_ends_the_search_while_leaves_are_out():
    tree = LoneTree(SETTINGS, 1 << 24, 0, 3, 64)
    position = Position("8k/9/6G2/9/6R2/9/9/9/K8 b - 1")
    result, _ = think(tree, position, None, dfpn_nodes=SETTINGS.dfpn_nodes)
    assert result.value == 1 and move_to_usi(result.move) == position.find_mate(31)
