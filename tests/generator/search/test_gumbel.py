import json
from pathlib import Path

import numpy as np
import pytest

from kifumill_core.shogi.notation import move_to_usi
from tests.generator.search import hashed_net
from tests.generator.search.driving import history, root_visits, search, started

CASES = json.loads((Path(__file__).parents[2] / "data" / "mctx.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["salt"]))
def test_every_leaf_the_move_and_the_policy_match_mctx(case):
    no_mates = {"leaf_mate_plies": 0, "root_mate_plies": 0}
    forest = started(case["sfen"], **no_mates, **case["settings"])
    noise, paths, root_labels = dict(zip(case["labels"], case["noise"], strict=True)), [], []

    def evaluate(leaves, rows):
        path, labels = path_of_newest_leaf(), leaves.labels[: leaves.offsets[1]].tolist()
        if not path:
            root_labels.extend(labels)
            forest.trees.slots["noise"][0, : len(labels)] = [noise[label] for label in labels]
        assert history(leaves) == path[-16:]
        leaves.logits[: len(labels)] = [hashed_net.logit(case["salt"], path, x) for x in labels]
        leaves.values[0] = hashed_net.value(case["salt"], path)
        paths.append(path)

    def path_of_newest_leaf():
        node = forest.trees.nodes[0, forest.trees.slots["node_count"][0] - 1]
        return [*paths[node["parent"]], int(node["history"][0]) - 1] if node["depth"] else []

    result = search(forest, evaluate)
    moves = list(map(move_to_usi, result.codes.tolist()))
    assert paths == case["leaves"]
    assert root_labels[moves.index(result.move)] == case["move"]
    policy = [result.policy[root_labels.index(label)] for label in case["labels"]]
    np.testing.assert_allclose(policy, case["policy"], rtol=0.002, atol=1e-6)


def test_sequential_halving_spends_exactly_its_budget():
    forest = started(simulations=200, considered_moves=16)
    search(forest)
    assert root_visits(forest) == [49, 49, 21, 21, *[9] * 4, *[3] * 8]


@pytest.mark.slow
def test_with_level_values_moves_are_drawn_from_the_policy():
    def evaluate(leaves, rows):
        leaves.logits[:600], leaves.values[0] = -30, 0.5
        leaves.logits[:3] = np.log([0.6, 0.3, 0.1])

    moves = [search(started(seed=seed, simulations=2), evaluate).move for seed in range(2000)]
    shares = sorted((moves.count(move) / 2000 for move in set(moves)), reverse=True)
    np.testing.assert_allclose(shares, [0.6, 0.3, 0.1], atol=0.035)


@pytest.mark.parametrize(("floor", "logits"), [(0, 5.1), (0.001, 5.1), (0.1, 0.51)])
def test_a_span_of_q_below_the_floor_is_stretched_only_as_the_floor_would_be(floor, logits):
    values = iter([0.5, 0.495, 0.505])  # the root's, then its two children's

    def evaluate(leaves, rows):
        leaves.logits[:600], leaves.values[0] = -30, next(values)
        leaves.logits[:2] = 0

    forest = started(simulations=2, considered_moves=2, q_span_floor=floor)
    second, first = sorted(search(forest, evaluate).policy)[-2:]
    assert np.log(first / second) == pytest.approx(logits, rel=0.01)
