from pathlib import Path

import numpy as np
import pytest

from generator.evaluators.ensemble import Ensemble
from generator.evaluators.standin import StandIn
from generator.labelling.blocks import Block, Labels, without_history
from generator.labelling.labeller import Labeller, labelling_config
from kifumill_core.config.schema import as_toml
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.shogi.packing import read_board
from kifumill_core.system.errors import KifumillError
from tests.generator.search.driving import MCTX, search, started

SFENS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()[:300]
ROOTS = without_history(np.concatenate([read_board(sfen)[0] for sfen in SFENS]))


def labels(evaluator=None, simulations=0, settings=(), gpu=-1, size=37):
    """Of every root, in blocks of `size` with empty blocks between them."""
    done = []

    def blocks():
        for first in range(0, len(SFENS), size):
            for part in (ROOTS.part(slice(first, first + size)), ROOTS.part(slice(0))):
                yield Block(part, np.arange(len(part.boards)), True, done.append)

    config = labelling_config(None, settings, gpu)
    Labeller(evaluator or StandIn(), config, simulations, gpu).label(blocks())
    joined = Labels(*map(np.concatenate, zip(*done, strict=True)))
    unused = np.arange(joined.codes.shape[1]) >= joined.counts[:, None]
    joined.codes[unused], joined.policies[unused] = 0, 0
    return joined


@pytest.mark.slow
@pytest.mark.parametrize("simulations", [0, 12])
@pytest.mark.parametrize(
    "options",
    [{"gpu": 0}, {"settings": ["worker.threads=5", "worker.batch_size=7"]}, {"size": 300}],
)
def test_threads_batches_and_blocks_change_no_label_and_no_order(simulations, options):
    wanted, got = labels(simulations=simulations), labels(simulations=simulations, **options)
    for column, other in zip(wanted, got, strict=True):
        np.testing.assert_array_equal(column, other)


def test_each_label_is_that_of_a_search_of_its_own():
    got = labels(simulations=20, settings=[f"search.{key}={as_toml(MCTX[key])}" for key in MCTX])
    for row, sfen in enumerate(SFENS[:40]):
        alone = search(started(sfen, simulations=20, gumbel_noise=0.0))
        assert (move_to_usi(int(got.moves[row])), got.values[row]) == alone[:2]
        np.testing.assert_array_equal(got.policies[row, : got.counts[row]], alone.policy)


def test_an_ensemble_gives_the_mean_value_and_the_mean_policy():
    one, other, both = map(labels, (StandIn(1), Level(), Ensemble([StandIn(1), Level()])))
    np.testing.assert_allclose(both.values, (one.values + other.values) / 2, rtol=1e-6)
    np.testing.assert_allclose(both.policies, (one.policies + other.policies) / 2, rtol=1e-4)


@pytest.mark.parametrize("gpu", [-1, 0])
def test_nan_is_an_error_and_no_label(gpu):
    for evaluator in (Level(np.nan), Ensemble([StandIn(), Level(np.nan)])):
        with pytest.raises(KifumillError, match="returns NaN"):
            labels(evaluator, gpu=gpu)


class Level(StandIn):
    def __init__(self, value=0.9):
        super().__init__(2)
        self.value = value

    def evaluate(self, leaves, rows):
        super().evaluate(leaves, rows)
        leaves.values[:rows] = self.value
