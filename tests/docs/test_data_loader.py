"""The manual's DataLoader, run as it is written."""

import re

import numpy as np
import pytest

import kifumill
from tests.docs.pages import PAGES, ROOT
from tests.games import random_game
from tests.learning import run_with_games, teacher_file

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork:DeprecationWarning", "ignore:This DataLoader will create"
)
PATHS = ["old.hcpe", "games.hcpe3", "runs/a"]


def examples(page):
    blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for code in blocks if "DataLoader" in code]


def samples(batches):
    """Each as its value and its number of attacked squares, which mirroring does not change."""
    pairs = [np.column_stack([value, planes.sum((1, 2, 3))]) for planes, value in batches]
    return list(map(tuple, np.concatenate(pairs).tolist()))


def test_the_manual_shows_one_way():
    assert [page.name for page in PAGES for _ in examples(page)] == ["python.md"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["3", "2, persistent_workers=True", "0"])
def test_each_sample_comes_once_an_epoch_in_a_new_order(tmp_path, monkeypatch, workers):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    teacher_file(tmp_path / PATHS[0], [random_game(seed, 40) for seed in range(100, 110)])
    teacher_file(tmp_path / PATHS[1], [random_game(seed, 40) for seed in range(200, 210)])
    run_with_games(tmp_path / PATHS[2], range(10), plies=40)
    whole = kifumill.batches(PATHS, value_target=True)
    wanted = sorted(samples((batch.input1, batch.value) for batch in whole))
    kept = {}

    def train(input1, input2, policy, value):
        assert all(torch.is_tensor(each) for each in (input1, input2, policy, value))
        kept.setdefault(names["epoch"], []).append((input1.numpy(), value.numpy()))

    (code,) = examples(ROOT / "docs" / "python.md")
    assert "num_workers=3" in code
    names = {"__name__": "__main__", "train": train}
    exec(code.replace("num_workers=3", f"num_workers={workers}"), names)
    first, second = map(samples, kept.values())
    assert len(wanted) == 1200 and sorted(first) == sorted(second) == wanted
    assert first != second
