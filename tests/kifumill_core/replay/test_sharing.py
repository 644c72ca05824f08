"""`kifumill.batches` in several processes."""

import multiprocessing

import numpy as np
import pytest

import kifumill
from tests.games import random_game
from tests.learning import run_with_games, teacher_file

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork:DeprecationWarning", "ignore:This DataLoader will create"
)
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = run_with_games(tmp_path_factory.mktemp("run"), range(15), plies=20).path
    next(kifumill.batches(path))  # so that no child has to load the kernels
    return path


def values(batches):
    """Random search values tell the samples apart."""
    return sorted(value for batch in batches for value in batch.search_value.tolist())


def data_loader(iterate):
    data = pytest.importorskip("torch.utils.data")

    class Dataset(data.IterableDataset):
        def __iter__(self):
            return iterate()

    return data.DataLoader(Dataset(), batch_size=None, num_workers=3, multiprocessing_context=FORK)


def test_each_worker_of_a_data_loader_gives_its_own_share(run, tmp_path):
    paths = [run, teacher_file(tmp_path / "a.psv", [random_game(n, 50) for n in range(50, 54)])]
    assert values(data_loader(lambda: kifumill.batches(paths))) == values(kifumill.batches(paths))


@pytest.mark.slow
@pytest.mark.parametrize("drawn", [0, 2])
def test_workers_share_a_pass_that_was_made_before_they_were(run, drawn):
    made = kifumill.batches(run, 16, seed=None)
    first, loader = [next(made) for _ in range(drawn)], data_loader(lambda: made)
    for _ in range(2):
        assert values([*first, *loader]) == values(kifumill.batches(run))


def test_a_loader_that_is_given_is_not_divided_again(run):
    loader = data_loader(lambda: kifumill.batches(run, loader=(0, 1)))
    assert values(loader) == sorted(3 * values(kifumill.batches(run)))


@pytest.mark.parametrize("drawn", [0, 2])
def test_processes_that_are_forked_after_the_call_give_each_sample_once(run, drawn):
    made, shares, all_began = kifumill.batches(run, 4, seed=None), FORK.Queue(), FORK.Barrier(3)
    first = [next(made) for _ in range(drawn)]

    def drain():
        own = next(made)
        all_began.wait(60)
        return values([own, *made])

    children = [FORK.Process(target=lambda: shares.put(drain()), daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    found = values(first) + drain() + shares.get(timeout=60) + shares.get(timeout=60)
    for child in children:
        child.join()
    assert sorted(found) == values(kifumill.batches(run))


def test_loaders_with_one_seed_mirror_different_rows(run):
    def mirrored(index):
        plain, mixed = (
            next(kifumill.batches(run, 40, shuffle=0, mirror=mirror, loader=(index, 2)))
            for mirror in (False, True)
        )
        return (plain.input1 != mixed.input1).any(axis=(1, 2, 3))

    assert np.count_nonzero(mirrored(0) != mirrored(1)) > 10
