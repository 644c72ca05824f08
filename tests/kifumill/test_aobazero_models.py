"""Each command that takes positions from outside gives the network their move numbers."""

from dataclasses import replace

import numpy as np
import pytest

import kifumill
from kifumill_core.replay.accuracy import played_minibatches
from kifumill_core.shogi.notation import START_SFEN
from tests.aobazero import SFENS, Watching, plain_planes, plain_values, planes_in, sfens_along
from tests.games import random_game
from tests.kifumill.data.examples import BINARY_WRITERS, as_bytes
from tests.kifumill.data.relabel.examples import run, saved
from tests.models import foreign_model

STARTS = [f"{START_SFEN.removesuffix('1')}{number}" for number in (185, 1, 465)]
GAMES = [
    replace(random_game(seed, 10, start), ending="resign", winner="white")
    for seed, start in enumerate(STARTS)
]
EXTENSIONS = [".psv", ".pack", ".hcpe", ".hcpe3"]


def wanted_planes(extension):
    """hcpe and hcpe3 have no move numbers, and these games are too short to count up to a plane."""
    has_numbers = extension in (".psv", ".pack")
    games = [(game.start_sfen if has_numbers else START_SFEN, game.move_codes) for game in GAMES]
    return [plain_planes(sfen) for game in games for sfen in sfens_along(*game)]


def teacher_file(folder, extension):
    return saved(folder, f"x{extension}", as_bytes(BINARY_WRITERS[extension], GAMES))


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_relabel(tmp_path, extension):
    run(teacher_file(tmp_path, extension), network := Watching())
    assert planes_in(network.features) == wanted_planes(extension)


@pytest.mark.parametrize("extension", [".psv", ".pack"])
def test_relabel_by_search(tmp_path, extension):
    run(teacher_file(tmp_path, extension), network := Watching(), simulations=1)
    roots = wanted_planes(extension)
    assert planes_in(network.features)[: len(roots)] == roots


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_accuracy(tmp_path, extension):
    minibatches = played_minibatches(teacher_file(tmp_path, extension), 7)
    assert planes_in(np.concatenate([m.features for m in minibatches])) == wanted_planes(extension)


def test_a_bad_record_does_not_shift_the_move_numbers(tmp_path):
    data = bytearray(as_bytes(BINARY_WRITERS[".psv"], GAMES))
    data[40:72] = b"\xff" * 32
    wanted, path = wanted_planes(".psv"), saved(tmp_path, "x.psv", data)
    del wanted[1]
    run(path, network := Watching())
    assert planes_in(network.features) == wanted
    assert planes_in(next(played_minibatches(path, 64)).features) == wanted


@pytest.mark.slow
def test_engine(tmp_path):
    model = foreign_model(hand_planes=86)
    lines = [*SFENS, f"sfen {STARTS[0]} moves 7g7f 3c3d 2g2f 8c8d 2f2e 8d8e"]
    last = "lnsgkgsnl/1r5b1/p1pppp1pp/6p2/1p5P1/2P6/PP1PPPP1P/1B5R1/LNSGKGSNL b - 191"
    with kifumill.Engine(saved(tmp_path, "aoba.onnx", model.SerializeToString())) as engine:
        values = [evaluation.value for evaluation in engine.evaluate(lines)]
    np.testing.assert_allclose(values, plain_values(model, [*SFENS, last]), atol=1e-5)
