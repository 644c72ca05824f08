"""A large input is sampled from end to end, and the summary claims no more than a sample can."""

import gzip

import numpy as np
import pytest

from kifumill.data.inspect.job import inspect_files
from kifumill.data.inspect.screen import summary_text
from kifumill_core.formats.imported import NO_POSITION
from kifumill_core.shogi.notation import START_SFEN
from tests.kifumill.data.inspect.examples import (
    content,
    games,
    named,
    psv_records,
    summary_of,
    written,
)
from tests.kifumill_core.formats.packing import packed

RECORDS, BUDGET = 200_000, 40_000


@pytest.mark.parametrize("packing", ["", ".gz"])
def test_a_sample_reaches_over_all_of_a_file(tmp_path, packing):
    records = psv_records(RECORDS)
    records["ply"] = 1 + np.arange(RECORDS) // 200
    records["position"][-RECORDS // 10 :] = 255
    data = records.tobytes()[:-1]
    data = gzip.compress(data, compresslevel=0) if packing else data
    summary = summary_of(tmp_path / f"x.psv{packing}", data, budget=BUDGET)
    assert summary.records == RECORDS - 1
    assert BUDGET < summary.sample.records < 2 * BUDGET
    assert summary.positions == pytest.approx(0.9 * RECORDS, rel=0.02)
    assert summary.damaged == pytest.approx(0.1 * RECORDS, rel=0.2)
    numbers = summary.move_numbers
    assert (numbers.min, numbers.median, numbers.max) == pytest.approx((1, 450, 900), abs=25)
    assert int(named(summary)[NO_POSITION][0].split()[1]) > 0.9 * RECORDS
    assert named(summary)["the file is truncated, 39 bytes into this record"] == ["record 200000"]


def test_a_sample_says_so_and_gives_no_share_of_repeats(tmp_path):
    path = written(tmp_path / "x.psv", psv_records(RECORDS))
    sampled, whole = (inspect_files([path], budget=budget).summary for budget in (BUDGET, None))
    assert (sampled.positions, sampled.repeated, whole.sample) == (RECORDS, None, None)
    assert sampled.in_check == pytest.approx(whole.in_check, rel=0.15)
    assert sampled.sample.repeated / sampled.sample.positions < whole.repeated / RECORDS
    for words in ("This is a sample", "1 in 5", "at least 9", "none in the sample"):
        assert words in summary_text(sampled) and words not in summary_text(whole)


def test_a_sample_of_games_still_counts_them_all(tmp_path):
    data = content(".pack") * 300
    summary = summary_of(tmp_path / "x.pack", data + data[:9], budget=140_000)
    assert summary.sample.share == pytest.approx(0.5, abs=0.05)
    assert summary.records == summary.games == 300 * len(games())
    assert summary.positions == 300 * sum(map(len, games()))
    assert summary.damage[0].places == [f"record {summary.records + 1}"]


def test_a_sample_of_a_text_keeps_games_whole_and_lines_their_numbers(tmp_path):
    game = f"V2.2\n'{'-' * 600}\nPI\n+\n+7776FU\n-3334FU\n%TORYO\n/\n"
    summary = summary_of(tmp_path / "x.csa", game.encode() * 600, budget=25_000)
    assert summary.sample.records < 300 and summary.damaged == 0
    assert (summary.games, summary.results.white) == pytest.approx((600, 1200), rel=0.05)
    lines = [f"{START_SFEN} # {'-' * 500}"] * 500 + [f"startpos moves 1a1i # {'-' * 500}"] * 100
    summary = summary_of(tmp_path / "x.sfen", "\n".join(lines).encode(), budget=25_000)
    assert summary.sample and 500 < int(summary.damage[0].places[0].split()[1]) < 515


def test_a_small_file_in_a_large_archive_is_examined_whole(tmp_path):
    members = {"a.psv": content(".psv"), "b.dat": bytes(2_000_000)}
    summary = summary_of(tmp_path / "x.tar", packed(".tar", members), budget=5000)
    assert (summary.positions, summary.sample) == (len(psv_records()), None)
