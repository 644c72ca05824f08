import json
from pathlib import Path

import numpy as np
import pytest

from kifumill_core.records.legality import pack_game
from tests.generator.search import hashed_net
from tests.generator.search.driving import history, play, root_visits, seated

CASES = json.loads((Path(__file__).parents[2] / "data" / "mctx.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["salt"]))
def test_every_leaf_the_move_and_the_policy_match_mctx(case):
    no_mates = {"leaf_mate_plies": 0, "root_mate_plies": 0}
    forest = seated(case["sfen"], selfplay={"policy_tail": 0.0}, **no_mates, **case["settings"])
    noise, paths = dict(zip(case["labels"], case["noise"], strict=True)), []

    def evaluate(leaves, rows):
        path, labels = path_of_newest_leaf(), leaves.labels[: leaves.offsets[1]].tolist()
        if not path:
            forest.trees.seat["noise"][0, : len(labels)] = [noise[label] for label in labels]
        assert history(leaves) == path[-16:]
        leaves.logits[: len(labels)] = [hashed_net.logit(case["salt"], path, x) for x in labels]
        leaves.values[0] = hashed_net.value(case["salt"], path)
        paths.append(path)

    def path_of_newest_leaf():
        node = forest.trees.nodes[0, forest.trees.seat["node_count"][0] - 1]
        return [*paths[node["parent"]], int(node["history"][0]) - 1] if node["depth"] else []

    game = play(forest, evaluate)
    packed = pack_game(game)
    assert paths == case["leaves"]
    assert packed.move_labels.tolist() == [case["move"]]
    ours = dict(zip(packed.policy_labels.tolist(), game.policy(0).values(), strict=True))
    policy = [ours.get(label, 0) for label in case["labels"]]
    np.testing.assert_allclose(policy, case["policy"], rtol=0.032, atol=2e-5)  # quantised


def test_sequential_halving_spends_exactly_its_budget():
    forest = seated(simulations=200, considered_moves=16)
    play(forest)
    assert root_visits(forest) == [49, 49, 21, 21, *[9] * 4, *[3] * 8]


def test_with_level_values_moves_are_drawn_from_the_policy():
    def evaluate(leaves, rows):
        leaves.logits[:600], leaves.values[0] = -30, 0.5
        leaves.logits[:3] = np.log([0.6, 0.3, 0.1])

    moves = [play(seated(seed=seed, simulations=2), evaluate).moves[0] for seed in range(2000)]
    shares = sorted((moves.count(move) / 2000 for move in set(moves)), reverse=True)
    np.testing.assert_allclose(shares, [0.6, 0.3, 0.1], atol=0.035)
