"""The files of `tests/data/cases` that hold games, as `import` takes them."""

import numpy as np
import pytest

from kifumill_core.formats.scores import to_scores
from kifumill_core.records.legality import check_game
from tests.cases import CASES
from tests.kifumill.data.examples import import_into


def scores_of(game):
    """For the mover, by ply from 1."""
    (plies,) = np.nonzero(~np.isnan(game.search_values))
    return dict(zip(plies + 1, to_scores(game.search_values[plies]), strict=True))


def test_a_damaged_second_stream_is_refused(tmp_path, caplog):
    path = CASES / "second_stream_damaged.psv.xz"
    report, games = import_into(tmp_path, path)
    assert (report.refused, games) == ([path], [])
    assert f"cannot unpack {path}" in caplog.text


def test_rshogis_scores_belong_to_the_moves_below_them(tmp_path):
    _, (game,) = import_into(tmp_path, CASES / "score_before_move.csa")
    assert scores_of(game) == pytest.approx({1: 100, 3: 900, 5: 2500}, abs=1)


def test_a_broken_byte_and_the_score_that_it_costs_are_named(tmp_path, caplog):
    _, (game,) = import_into(tmp_path, CASES / "one_broken_byte.csa")
    assert scores_of(game) == pytest.approx({1: 120, 3: 1300}, abs=1)
    assert "one_broken_byte.csa, line 4: this is not UTF-8" in caplog.text
    assert "one_broken_byte.csa, line 13: what seems to be a score is garbled" in caplog.text


def test_mixed_encodings_are_named(tmp_path, caplog):
    import_into(tmp_path, CASES / "joined_utf8_and_sjis.kif")
    assert "line 15: this is not UTF-8, but line 1 is" in caplog.text
    assert caplog.text.count("mixes encodings. It is read as Shift_JIS") == 1


def test_white_declares_with_the_points_of_its_handicap(tmp_path):
    _, (game,) = import_into(tmp_path, CASES / "handicap_declaration.csa")
    assert (game.ending, game.winner, game.has_result) == ("declaration", "white", True)
    check_game(game)
