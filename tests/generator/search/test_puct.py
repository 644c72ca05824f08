import math

import numpy as np

from tests.generator.search import hashed_net
from tests.generator.search.driving import history, root_visits, search, started

BARE = {"algorithm": "puct", "leaf_mate_plies": 0, "root_mate_plies": 0}


class Textbook:
    """PUCT that scores every move of every node, fed the real search's evaluations."""

    def __init__(self):
        self.priors, self.visits, self.sums = {}, {}, {}

    def next_leaf(self, path=()):
        if path not in self.priors:
            return path
        n, priors = self.visits[path], self.priors[path]
        tried = sum(prior for label, prior in priors.items() if (*path, label) in self.visits)
        untried_q = self.sums[path] / n - (0.2 * math.sqrt(tried) if path else 0)
        weight = (1.25 + math.log((1 + n + 19652) / 19652)) * math.sqrt(n)

        def score(child):
            visits = self.visits.get(child, 0)
            q = 1 - self.sums[child] / visits if visits else untried_q
            return q + weight * priors[child[-1]] / (1 + visits)

        return self.next_leaf(max(((*path, label) for label in priors), key=score))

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
