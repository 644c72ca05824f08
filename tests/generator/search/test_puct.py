import math
from collections import Counter

import numpy as np
import pytest

from generator.evaluators.standin import StandIn
from kifumill import Position
from kifumill.usi import analysis
from kifumill_core.shogi.notation import move_from_usi
from tests.games import assert_legal
from tests.generator.search import hashed_net
from tests.generator.search.driving import (
    assert_sound_tree,
    history,
    root_visits,
    search,
    self_play,
    started,
)
from tests.generator.search.test_play import ROOTS

BARE = {"algorithm": "puct", "leaf_mate_plies": 0, "root_mate_plies": 0}
QUIET = {"dirichlet_weight": 0.0, "sampled_plies": 0, **BARE}


class Textbook:
    """PUCT that scores every move of every node, fed the real search's evaluations."""

    def __init__(self):
        self.priors, self.visits, self.sums = {}, {}, {}

    def next_leaf(self, path=(), root_depth=0):
        if path not in self.priors:
            return path
        n, priors = self.visits[path], self.priors[path]
        tried = sum(prior for label, prior in priors.items() if (*path, label) in self.visits)
        untried_q = self.sums[path] / n - (0.2 * math.sqrt(tried) if len(path) > root_depth else 0)
        weight = (1.25 + math.log((1 + n + 19652) / 19652)) * math.sqrt(n)

        def score(child):
            visits = self.visits.get(child, 0)
            q = 1 - self.sums[child] / visits if visits else untried_q
            return q + weight * priors[child[-1]] / (1 + visits)

        return self.next_leaf(max(((*path, label) for label in priors), key=score), root_depth)

    def add(self, path, labels, logits, value):
        self.priors[path] = dict(zip(labels, np.exp(logits) / np.exp(logits).sum(), strict=True))
        for depth in range(len(path), -1, -1):
            self.visits[path[:depth]] = self.visits.get(path[:depth], 0) + 1
            self.sums[path[:depth]] = self.sums.get(path[:depth], 0) + value
            value = 1 - value


def test_every_leaf_is_the_one_that_the_formula_gives():
    book = Textbook()

    def evaluate(leaves, rows):
        path, labels = tuple(history(leaves)), leaves.labels[: leaves.offsets[1]].tolist()
        assert path == book.next_leaf()
        logits = [hashed_net.logit(0, path, label) for label in labels]
        leaves.logits[: len(labels)], leaves.values[0] = logits, hashed_net.value(0, path)
        book.add(path, labels, logits, float(leaves.values[0]))

    forest = started(simulations=400, dirichlet_weight=0.0, sampled_plies=0, **BARE)
    result = search(forest, evaluate)
    visits = sorted((n for path, n in book.visits.items() if len(path) == 1), reverse=True)
    assert root_visits(forest) == visits
    assert sum(visits) == 400
    assert abs(result.policy.max() - visits[0] / 400) < 1e-6


def test_root_noise_is_dirichlet():
    draws = []
    for seed in range(400):
        forest = started(seed=seed, simulations=1, **BARE)
        search(forest)
        gammas = np.exp(forest.trees.slots["noise"][0, :30].astype(float))
        draws.append(gammas / gammas.sum())
    expected_variance = (1 / 30) * (29 / 30) / (30 * 0.15 + 1)
    assert abs(np.var(draws) / expected_variance - 1) < 0.1


def hashed(leaves, rows):
    path, labels = tuple(history(leaves)), leaves.labels[: leaves.offsets[1]].tolist()
    leaves.logits[: len(labels)] = [hashed_net.logit(0, path, label) for label in labels]
    leaves.values[0] = hashed_net.value(0, path)


@pytest.mark.parametrize("plies", [0, 1, 2])
def test_a_kept_tree_goes_on_as_the_formula_gives(plies):
    book, root = Textbook(), ()

    def evaluate(leaves, rows):
        path, labels = tuple(history(leaves)), leaves.labels[: leaves.offsets[1]].tolist()
        assert path == book.next_leaf(root, len(root))
        hashed(leaves, rows)
        book.add(path, labels, leaves.logits[: len(labels)].astype(float), float(leaves.values[0]))

    forest, position = started(simulations=300, reuse_tree=True, **QUIET), Position()
    for _ in range(3):
        search(forest, evaluate)
        assert book.visits[root] == 301
        assert_sound_tree(forest.trees)
        node = forest.trees.nodes[0, 0]
        for _ in range(plies):
            branches = forest.trees.children[0, node["first_branch"] :][: node["branch_count"]]
            node = max(forest.trees.nodes[0, branches], key=lambda child: child["visits"])
            root += (int(node["history"][0]) - 1,)
            position.push(analysis._usi(node["move"], position.turn == "white"))
            forest.advance(0, position.move_codes[-1:])
        assert book.visits[root] > 2
        forest.start(0)


def test_a_kept_root_gets_its_noise():
    forest = started(simulations=300, reuse_tree=True, **BARE)
    forest.advance(0, [move_from_usi(search(forest, hashed).move)])
    forest.start(0)
    search(forest, hashed)
    slot, root = forest.trees.slots[0], forest.trees.nodes[0, 0]
    network, noise = (np.exp(slot[name][:30].astype(float)) for name in ("root_logits", "noise"))
    mixed = 0.75 * network / network.sum() + 0.25 * noise / noise.sum()
    branches = root["first_branch"] + np.arange(root["branch_count"])
    tried = forest.trees.nodes[0, forest.trees.children[0, branches]]["move_index"]
    assert np.allclose(forest.trees.priors[0, branches], mixed[tried], rtol=1e-3)


def test_self_play_with_a_kept_tree_asks_less():
    options = {"algorithm": "puct", "simulations": 200, "selfplay": {"max_plies": 60}}
    plain, kept = self_play(**options), self_play(reuse_tree=True, **options)
    assert_legal(kept.game)
    assert kept.asked.total() / len(kept.game) < 0.97 * plain.asked.total() / len(plain.game)


def test_an_early_stop_saves_simulations_and_changes_no_move():
    spent = []
    for sfen in ROOTS[:12]:
        whole, early = (started(sfen, simulations=200, early_stop=on, **QUIET) for on in (0, 1))
        assert search(whole).move == search(early).move
        first, second, *_ = visits = [*root_visits(early), 0]
        assert sum(visits) in (1, 200) or first - second - (200 - sum(visits)) in (1, 2)
        spent.append(sum(visits))
    assert len([each for each in spent if 1 < each < 200]) > 3


@pytest.mark.parametrize("algorithm", ["gumbel", "puct"])
def test_the_policy_temperature_divides_the_logits_at_every_node(algorithm):
    def halved(leaves, rows):
        StandIn().evaluate(leaves, rows)
        leaves.logits[: leaves.offsets[rows]] /= 2

    options = {"algorithm": algorithm, "simulations": 200, "cache": 1 << 20}
    warm = search(started(policy_temperature=2.0, **options)).policy
    assert np.array_equal(warm, search(started(**options), halved).policy)
    assert not np.array_equal(warm, search(started(**options)).policy)


@pytest.mark.slow
def test_a_drawn_move_follows_the_temperature_and_the_cutoff():
    def draws(**options):
        settings = {"simulations": 30, "dirichlet_weight": 0.0, **BARE, **options}
        forests = [started(seed=seed, **settings) for seed in range(300)]
        return Counter(search(forest).move for forest in forests), forests[0]

    counts, forest = draws(sampling_temperature=0.25)
    weights = np.array(root_visits(forest)) ** 4
    assert abs(max(counts.values()) / 300 - weights[0] / weights.sum()) < 0.08
    root = forest.trees.nodes[0, 0]
    branches = root["first_branch"] + np.arange(root["branch_count"])
    means = forest.trees.means[0, branches]
    near = means >= means[forest.trees.visits[0, branches].argmax()] - 0.01
    assert len(draws(sampling_cutoff=0.01)[0]) == near.sum() < len(means)


def test_a_close_call_is_drawn_between_the_two_most_visited_moves():
    def moves(ratio):
        options = {"simulations": 150, "close_call_ratio": ratio, **QUIET}
        return {search(started(seed=seed, **options), hashed).move for seed in range(12)}

    search(forest := started(simulations=150, **QUIET), hashed)
    first, second, third, *_ = root_visits(forest)
    assert first > second > third
    assert [len(moves(first / second + margin)) for margin in (-0.01, 0.01)] == [1, 2]
