"""Every kind of damage is named and counted, and the rest of the file is still reported."""

import io
import json
import sys

import pytest

from kifumill.data.inspect.job import inspect_files
from kifumill_core.formats.imported import NO_POSITION
from kifumill_core.formats.teacher.table import FORMATS
from tests.cases import CASES
from tests.kifumill.data.examples import hcpe, hcpe3
from tests.kifumill.data.inspect.examples import content, named, psv_records, summary_of, written
from tests.kifumill_core.formats.packing import COMPRESSIONS, packed

TWO_PAWNS = "4k4/9/9/9/9/P8/P8/9/4K4 b 2r2b4g4s4n4l16p 1"
GAME = hcpe3(("7g7f", {"7g7f": 3}))


def test_bad_positions_are_named_by_record_and_cause(inspect, tmp_path):
    sound, impossible = hcpe("7g7f"), hcpe("5i5h", result=3, sfen=TWO_PAWNS)
    records = [sound, b"\xff" * 38, hcpe("7g7e"), hcpe("7g7f", result=3), impossible, sound[:9]]
    summary = summary_of(tmp_path / "x.hcpe", b"".join(records))
    assert named(summary) == {
        NO_POSITION: ["record 2"],
        "its move is illegal": ["record 3"],
        "its result is not a win, a loss or a draw": ["record 4"],
        "its position breaks the rules": ["record 5"],
        "the file is truncated, 9 bytes into this record": ["record 6"],
    }
    assert (summary.records, summary.positions, summary.damaged) == (5, 3, 5)
    status, out, _ = inspect("x.hcpe")
    assert status == 0 and "x.hcpe, record 3: its move is illegal" in out


def test_bad_games_are_named_by_record_and_cause(tmp_path):
    bad = [
        hcpe3(("7g7e", {})),
        hcpe3(("7g7f", {"7g7f": 1}), ("3c3d", {"2g2f": 1})),
        hcpe3(("7g7f", {"7g7f": 1}), result=3),
        hcpe3(),
        hcpe3(("7g7f", {"7g7f": 0})),
    ]
    summary = summary_of(tmp_path / "x.hcpe3", b"".join([GAME, *bad, GAME, bytes(100), GAME]))
    assert named(summary) == {
        "the game has an illegal move": ["record 2"],
        "the game has visits for an illegal move, or for one move twice": ["record 3"],
        "its result is not a win, a loss or a draw": ["record 4"],
        "the game has no moves": ["record 5"],
        "the visits of a move are all zero": ["record 6"],
        "the file is damaged at byte 318, and no game can be found in its last 146 bytes": [
            "record 8"
        ],
    }
    assert (summary.games, summary.damaged, summary.minor_faults) == (3, 5, 1)
    assert summary.unread_bytes == 146


def test_a_text_with_many_faults_has_all_counted_and_some_named(tmp_path):
    lines = ["startpos", *(f"startpos moves 1{a}9{b}" for a in "abcde" for b in "abcde")]
    summary = summary_of(tmp_path / "x.sfen", "\n".join(lines).encode())
    assert (summary.positions, summary.damaged, summary.unlisted_faults) == (1, 25, 15)
    assert named(summary)["move 1, 1a9a, is illegal"] == ["line 2"]
    summary = inspect_files([CASES / "one_broken_byte.csa"]).summary
    assert (summary.damaged, summary.minor_faults, summary.damage[0].places) == (0, 1, ["line 13"])


def test_a_file_whose_beginning_is_lost_is_still_inspected(inspect, tmp_path):
    written(tmp_path / "x.psv", bytes(80_000) + psv_records(2000).tobytes())
    status, out, _ = inspect("x.psv")
    assert status == 0 and "x.psv, 2,000 records (1, 2, 3, 4, 5 ... 2000): these bytes" in out


def test_an_older_move_encoding_is_told_and_its_positions_count(tmp_path):
    records = psv_records(100)
    records["move"][20:] = 0x2917
    summary = summary_of(tmp_path / "x.psv", records)
    assert (summary.positions, summary.damaged) == (100, 80)
    assert "older move encoding" in summary.notes[0]


@pytest.mark.parametrize("packing", [".gz", ".tar"])
def test_packing_that_is_cut_short_gives_what_it_holds(tmp_path, packing):
    data = psv_records(20_000).tobytes()
    whole = packed(".tar", {"a.psv": data}) if packing == ".tar" else COMPRESSIONS[".gz"](data, 0)
    summary = summary_of(tmp_path / f"x.psv{packing}", whole[:600_000])
    assert 13_000 < summary.positions < 15_000 and not summary.refused
    assert named(summary)["it is cut short: fetch or copy it again"] == ["packing"]


def test_damaged_packing_is_reported_and_fails(inspect):
    status, out, errors = inspect(CASES / "second_stream_damaged.psv.xz", "--json")
    assert (status, json.loads(out)["positions"], json.loads(out)["damaged"]) == (2, 12, 1)
    assert errors.startswith("kifumill: cannot unpack") and errors.count("\n") == 1


@pytest.mark.parametrize("real", [".hcpe3", ".hcpe", ".psv", ".hcp", ".pack", ".csa"])
def test_a_misnamed_file_is_refused_with_its_right_extension(tmp_path, real):
    for extension in {*FORMATS, ".kif", ".dat"} - {real, ".bin"}:
        summary = summary_of(tmp_path / f"x{extension}", content(real)[:6000])
        assert summary.refused[0].endswith(f"it reads as {real}, so give it that extension")
        assert (summary.records, summary.formats) == (0, {})


def test_a_refused_file_costs_no_other(inspect, tmp_path):
    written(tmp_path / "a.psv", COMPRESSIONS[".xz"](content(".psv")))
    written(tmp_path / "b.psv", psv_records(5))
    assert inspect("a.psv")[:2] == (2, "")
    status, out, errors = inspect("a.psv", "b.psv", "--json")
    assert (status, json.loads(out)["positions"]) == (2, 5)
    assert errors.startswith("kifumill: a.psv is not PSV") and "add .xz to its name" in errors


def test_an_empty_file_is_said_to_be_empty(inspect, tmp_path):
    names = [written(tmp_path / f"x{each}", b"").name for each in (".psv", ".hcpe3", ".csa")]
    status, out, _ = inspect(*names, "--html", "x.html")
    assert status == 0 and all(f"{name} is empty." in out for name in names)


def test_a_fault_that_quotes_japanese_is_printed_in_any_locale(inspect, tmp_path, monkeypatch):
    written(tmp_path / "x.kifu", "手合割：平手\n1 ７六歩(77)\nこれは何\n".encode())
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert inspect("x.kifu")[0] == inspect("x.kifu", "--json")[0] == 0
    out.seek(0)
    *text, as_json = out.readlines()
    assert "line 3" in text[-1] and "これは何" in json.loads(as_json)["damage"][0]["cause"]
