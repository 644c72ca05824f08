"""What a summary says of sound files, against cshogi."""

import json
from collections import Counter
from functools import cache

import cshogi
import numpy as np
import pytest
from msgspec.structs import astuple

from kifumill.data.inspect.job import inspect_files
from kifumill.data.inspect.repeats import RepeatCounter
from kifumill_core.formats.teacher.table import FORMATS
from tests.cases import CASES
from tests.kifumill.data.examples import PUBLIC_DATA, hcpe3, mark_as_relabelled, needs_public_data
from tests.kifumill.data.inspect.examples import content, games, psv_records, summary_of, written
from tests.kifumill_core.formats.packing import COMPRESSIONS, packed


@cache
def by_cshogi():
    counts, seen, move_numbers = Counter(), set(), []
    for game in games():
        board = cshogi.Board(game.start_sfen)
        for move in game.moves:
            position, number = board.sfen().rsplit(" ", 1)
            black, white = (board.king_square(side) % 9 for side in (0, 1))
            counts.update([game.winner, "positions"], in_check=board.is_check())
            counts.update(entered=black < 3 or white > 5, repeated=position in seen)
            seen.add(position)
            move_numbers.append(int(number))
            board.push_usi(move)
    assert len(+counts) == 7
    return counts, move_numbers


def spread(numbers):
    marks = np.percentile(numbers, [0, 5, 25, 50, 75, 95, 100], method="inverted_cdf")
    return *marks, round(np.mean(numbers), 2)


@pytest.mark.parametrize("extension", [*FORMATS, ".csa"])
def test_every_format_has_the_counts_that_cshogi_finds(tmp_path, extension):
    summary = summary_of(tmp_path / f"x{extension}", content(extension))
    counts, move_numbers = by_cshogi()
    assert (summary.positions, summary.damaged, summary.sample) == (counts["positions"], 0, None)
    assert (summary.in_check, summary.entered_king) == (counts["in_check"], counts["entered"])
    assert (summary.repeated, summary.repeated_is_exact) == (counts["repeated"], True)
    results = counts["black"], counts["white"], counts[None], 0
    assert astuple(summary.results) == ((0, 0, 0, sum(results)) if extension == ".hcp" else results)
    if extension in (".hcpe", ".hcp"):
        assert summary.move_numbers is None
    else:
        assert astuple(summary.move_numbers) == spread(move_numbers)
    if extension in (".hcpe3", ".pack", ".csa"):
        assert summary.records == summary.games == len(games())
        assert astuple(summary.game_lengths) == spread([len(game) for game in games()])
        assert summary.game_results.white == sum(game.winner == "white" for game in games())


def test_policy_sizes_count_the_moves_that_have_visits(tmp_path):
    sizes = np.concatenate([np.diff(game.policy_offsets) for game in games()])
    assert astuple(summary_of(tmp_path / "x.hcpe3", content(".hcpe3")).policy_sizes) == spread(
        sizes
    )
    data = hcpe3(("7g7f", {}), ("3c3d", {"3c3d": 5, "8c8d": 0, "1c1d": 1}))
    summary = summary_of(tmp_path / "x.hcpe3", data)
    assert (summary.without_policy, summary.policy_sizes.min, summary.without_score) == (1, 2, 2)


def test_mates_are_counted_apart_from_the_spread_of_scores(tmp_path):
    records = psv_records(7)
    records["score"] = [-32768, -30000, -29999, 0, 5, 29999, 31990]
    summary = summary_of(tmp_path / "x.psv", records)
    assert (summary.mate_scores, astuple(summary.scores)) == (3, spread([-29999, 0, 5, 29999]))


@pytest.mark.parametrize("extension", [".psv", ".hcpe"])
def test_the_scale_is_fitted_from_the_side_to_move(tmp_path, extension):
    known, rng = FORMATS[extension], np.random.default_rng(0)
    records = known.whole_records(content(extension) * 25).copy()
    scores, white_moves = rng.normal(0, 700, len(records)), records["position"][:, 0] & 1
    wins = rng.random(len(records)) < 1 / (1 + np.exp(-scores / 400))
    records["score"] = scores
    records["result"] = 2 * wins - 1 if extension == ".psv" else 1 + (wins == white_moves)
    mark_as_relabelled(path := written(tmp_path / f"x{extension}", records), 465)
    summary = inspect_files([path]).summary
    assert summary.score_scale.fitted == pytest.approx(400, rel=0.05)
    assert (summary.score_scale.read_at, summary.notes) == ([465], [])
    records["score"] = np.where(white_moves, -scores, scores)
    (note,) = summary_of(path, records).notes
    assert note.startswith("With White to move, the score favours the side that won in only 2")


def test_files_archives_and_folders_are_counted_together(tmp_path):
    psv, positions = content(".psv"), len(psv_records())
    written(tmp_path / "a.psv.zst", COMPRESSIONS[".zst"](psv))
    written(tmp_path / "b.tar.gz", packed(".tar.gz", {"c.hcpe3": content(".hcpe3"), "d.md": b""}))
    written(tmp_path / "notes.txt", b"")
    progress = []
    summary = inspect_files([tmp_path], lambda *step: progress.append(step)).summary
    assert (summary.formats, summary.positions) == ({"PSV": 1, "hcpe3": 1}, 2 * positions)
    assert summary.repeated == positions + by_cshogi()[0]["repeated"]
    assert summary.passed_over == {".md": 1, ".txt": 1}
    assert progress == sorted(progress) and progress[-1] == (summary.bytes, summary.bytes)


def test_a_line_without_moves_is_one_position(tmp_path):
    text = "startpos\n# a comment\n4k4/4G4/9/9/9/9/9/9/4K4 w - 70\nstartpos moves 7g7f 3c3d\n"
    summary = summary_of(tmp_path / "x.sfen", text.encode())
    assert (summary.records, summary.positions, summary.games, summary.damaged) == (3, 4, 1, 0)
    assert (summary.in_check, summary.repeated, summary.handicap) == (1, 1, 1)
    assert summary.move_numbers.max == 70


def test_odd_files_that_are_sound_have_no_damage():
    names = "dual_label.psv", "handicap.psv", "pack_interrupt_timeup_foul.pack"
    dual, handicap, pack = summaries = [inspect_files([CASES / name]).summary for name in names]
    assert [each.damaged for each in summaries] == [0, 0, 0]
    assert dual.without_policy == 24 and "second scores" in dual.notes[0]
    assert (handicap.handicap, pack.results.unknown) == (12, 18)


def test_repeats_are_estimated_once_there_is_no_room_for_all_positions():
    rng = np.random.default_rng(0)
    keys = rng.integers(-(2**63), 2**63 - 1, 200_000)
    for repeats in (keys[:0], keys[:100_000], keys[:1].repeat(100_000)):
        counter = RepeatCounter(room=20_000)
        for part in np.array_split(rng.permutation(np.append(keys, repeats)), 50):
            counter.add(part)
        assert counter.count() == (pytest.approx(len(repeats), rel=0.05), False)


@needs_public_data
def test_an_outside_file_has_the_counts_that_cshogi_gave(inspect):
    status, out, _ = inspect(PUBLIC_DATA / "teacher" / "engine-games.hcpe", "--json")
    found = json.loads(out)
    assert (status, found["positions"], found["in_check"], found["damaged"]) == (0, 30099, 3288, 0)
    assert found["results"] == {"black": 13912, "white": 15911, "draw": 276, "unknown": 0}
    assert (found["entered_king"], found["repeated"]) == (433, 28)
