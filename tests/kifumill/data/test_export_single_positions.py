"""Games of one move are exported in bulk, just as they would be one by one."""

import random
from dataclasses import replace

import numpy as np
import pytest

from kifumill.bench.exporting import bench_export
from kifumill.data.exports import job
from kifumill.data.exports.selection import Selection
from kifumill_core.records.engine_side import EngineSide, with_engine_side
from kifumill_core.shogi.notation import START_SFEN
from tests.games import random_game
from tests.kifumill.data.examples import MATE_IN_ONE, SIX_PIECE_HANDICAP, run_with, scripted_game

WHITE_TO_MOVE = "lnsgkgsnl/1r5b1/ppppppppp/9/9/2P6/PP1PPPPPP/1B5R1/LNSGKGSNL w - 70000"
VALUES = [0.5, 0.3, 0.9, 0, 1, np.nan]


def single_position(seed):
    """With each trait that an export looks at drawn by chance."""
    rng = random.Random(seed)
    game = random_game(seed, 1, rng.choice([START_SFEN, WHITE_TO_MOVE] * 3 + [SIX_PIECE_HANDICAP]))
    game = replace(game, ending="unknown", winner=rng.choice([None, "black", "white"]))
    nothing = np.zeros(0, np.uint16)
    no_policy = {"policy_offsets": np.zeros(2, np.int32)}
    no_policy |= {"policy_codes": nothing, "policy_weights": nothing}
    oddities = [
        replace(scripted_game(MATE_IN_ONE, "G*5b", "mate", "black"), id=game.id),
        replace(game, move_codes=np.zeros(1, np.uint16), **no_policy),
        replace(game, **no_policy),
        replace(game, winner=None, has_result=False),
        replace(game, winner=None, ending="move_limit"),
        replace(game, full_search=np.zeros(1, np.bool_)),
        replace(game, models=np.ones(1, np.int32)),
        replace(game, worker="other"),
        with_engine_side(game, EngineSide("", "white")),
    ]
    game = rng.choice([game, game, game, *oddities])
    value = rng.choice(VALUES)
    exact = {0: [-31_990, np.nan], 1: [31_993, np.nan], 0.9: [20.0, np.nan]}.get(value, [np.nan])
    values, exact_scores = np.float32([value]), np.float32([rng.choice(exact)])
    return replace(game, search_values=values, exact_scores=exact_scores)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_with(tmp_path_factory.mktemp("run"), [single_position(seed) for seed in range(300)])


@pytest.mark.parametrize("extension", [".hcpe", ".psv", ".hcp", ".hcpe3"])
@pytest.mark.parametrize("selection", [Selection(), Selection((0, 0), ("te*",))])
def test_the_bytes_and_the_report_are_the_same(run, tmp_path, monkeypatch, extension, selection):
    def export(name):
        report = job.export_games(run, path := tmp_path / f"{name}{extension}", selection)
        return path.read_bytes(), report.games, report.positions, list(report.remarks.items())

    with monkeypatch.context() as patch:
        patch.setattr(job, "can_export_in_bulk", lambda *_: False)
        one_by_one = export("a")
    monkeypatch.delattr(job, "unpack_setup")  # which only the other way needs
    assert export("b") == one_by_one
    assert 120 < one_by_one[1] < 300 and one_by_one[3]


def test_the_benchmark_counts_what_was_written():
    speed = bench_export(5000, ".hcpe")
    assert speed.positions == 5000 and speed.positions_per_second > 0
