"""The binary inputs of tests/data/cases."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from kifumill import batches, read_games
from kifumill_core.formats.teacher.positions import PSV, PSV_FORMAT
from kifumill_core.replay.accuracy import played_minibatches
from tests.cases import CASES
from tests.kifumill.data.examples import chances, scored_file, stored_values


def test_a_pack_game_that_ends_by_interruption_time_or_foul_has_no_result(kifumill, caplog):
    shutil.copy(CASES / "pack_interrupt_timeup_foul.pack", "x.pack")
    assert kifumill("import x.pack --dir new")[0] == 0
    games = list(read_games("new"))
    assert [(len(game), game.has_result, game.winner) for game in games] == [
        (plies, False, None) for plies in (4, 6, 8)
    ]
    assert [bool(np.isnan(game.search_values).all()) for game in games] == [True, True, False]
    assert caplog.text.count("evaluations are left out") == 2
    assert "3 games left out: they have no result" in kifumill("export new x.psv")[1]


def test_handicap_positions_are_learned_and_left_out_of_hcpe3(kifumill, tmp_path):
    shutil.copy(CASES / "handicap.psv", "x.psv")
    assert "Imported 12 games" in kifumill("import x.psv --dir new")[1]
    assert "12 games left out: handicap" in kifumill("export new y.hcpe3")[1]
    assert (tmp_path / "y.hcpe3").read_bytes() == b""
    kifumill("export new y.psv")
    assert (tmp_path / "y.psv").read_bytes() == (CASES / "handicap.psv").read_bytes()
    assert len(next(batches("x.psv")).result) == 12


def test_a_dual_label_file_gives_its_first_scores_and_no_move(kifumill, caplog):
    shutil.copy(CASES / "dual_label.psv", "x.psv")
    assert "24 positions with no move" in kifumill("import x.psv --dir new")[1]
    assert "second scores in place of moves" in caplog.text
    assert stored_values("new") == chances(np.fromfile("x.psv", PSV)["score"].tolist(), 600)
    batch = next(batches("x.psv", shuffle=0))
    assert (batch.search_value.tolist(), batch.policy.any()) == (stored_values("new"), False)
    assert [each.rows for each in played_minibatches(Path("x.psv"), 64)] == [24]


@pytest.mark.parametrize(
    ("change", "moves", "dual"),
    [
        (lambda records: records["move"], True, False),
        (lambda records: 0, False, False),
        (lambda records: records["move"] ^ 0x4040, False, False),
        (lambda records: (records["score"] // 2 + 7).view("<u2"), False, True),
    ],
    ids=["moves", "no moves", "another encoding", "second scores"],
)
def test_second_scores_are_told_from_moves(tmp_path, change, moves, dual):
    scores = np.random.default_rng(0).integers(-3000, 3000, 40).tolist()
    records = np.fromfile(scored_file(tmp_path / "x.psv", scores), PSV)
    records["move"] = change(records)
    assert (PSV_FORMAT.holds_moves(records), PSV_FORMAT.is_dual_label(records)) == (moves, dual)
