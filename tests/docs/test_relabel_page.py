"""Runs the commands of docs/relabel.md, as they stand there, on a small file and a small model.

The tests' own engine stands in for `usi:fairy-stockfish`. `sbatch` has a test of its own.
"""

from pathlib import Path

import numpy as np
import pytest

from kifumill_core.formats.teacher.positions import PSV
from tests.docs.pages import ROOT, shell_commands
from tests.docs.test_commands import clone, do_kifumill  # noqa: F401
from tests.kifumill.data.relabel.examples import SFENS, records
from tests.kifumill.data.relabel.teacher_engine import model, score_of
from tests.kifumill.data.relabel.test_leaves import board_of, names
from tests.models import foreign_model

COUNT = 120


@pytest.mark.slow
def test_the_page_leads_to_a_training_and_a_validation_set():
    records("psv", SFENS[:COUNT] * 2).tofile("games.psv")
    Path("model.onnx").write_bytes(foreign_model(0).SerializeToString())
    for program, *words in shell_commands(ROOT / "docs" / "relabel.md"):
        if program != "sbatch":
            words = [model() if word == "usi:fairy-stockfish" else word for word in words]
            do_kifumill(["2" if word == "32" else word for word in words])

    train, validation, quiet = (
        np.fromfile(name, PSV) for name in ("train.psv", "train-validation.psv", "quiet/games.psv")
    )
    wanted = {*names([each for each in quiet if not board_of(each).is_check()])}
    assert sorted(names(train) + names(validation)) == sorted(wanted)
    assert 0 < len(validation) < len(train) / 5
    assert Path("games.psv.scores.i16").stat().st_size == 2 * 2 * COUNT
    assert np.fromfile("by-engine/games.psv", PSV)["score"][0] == score_of(SFENS[0])
