"""The scales and the mates that `relabel` writes."""

import numpy as np
import pytest

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.positions import HCPE, PSV
from kifumill_core.formats.teacher.scale_marks import scale_of
from tests.kifumill.data.relabel.examples import (
    MATE_IN_3,
    MATED,
    SFENS,
    Constant,
    Failing,
    half_done_by_the_second_release,
    read_hcpe3,
    records,
    run,
    run_all,
    saved,
)


def scores(path):
    return np.fromfile(path, HCPE if path.suffix == ".hcpe" else PSV)["score"].tolist()


def test_each_output_has_its_formats_scale_and_its_mark_says_so(tmp_path):
    kinds = {"a.psv": "psv", "b.bin": "psv", "c.hcpe": "hcpe"}
    files = [saved(tmp_path, name, records(kind, SFENS[:1])) for name, kind in kinds.items()]
    run_all(files, out := tmp_path / "out", Constant(0.75))
    assert [scores(out / name) for name in kinds] == [[659], [659], [831]]
    run_all(files[:1], out, Constant(0.75), as_hcpe3=True)
    assert read_hcpe3(out / "a.hcpe3")[0][3] == 831
    run_all(files, out, Constant(0.75), score_scale=465)
    assert [scale_of(out / name) for name in (*kinds, "a.hcpe3")] == [465, 465, 465, SCALE]


@pytest.mark.parametrize("part", [(0, 1), (1, 2)])
def test_a_job_of_the_second_release_goes_on_at_its_scale(tmp_path, small_pieces, part):
    files, out = half_done_by_the_second_release(tmp_path), tmp_path / "out"
    assert run_all(files, out, part=part).new_positions == 64
    assert run_all(files, out, Failing(0)).skipped == 2
    files.append(saved(tmp_path, "c.psv", records("psv", SFENS[:9])))
    run_all(files[2:], out)
    run_all(files, tmp_path / "whole", score_scale=SCALE)
    for file in files:
        assert scores(out / file.name) == scores(tmp_path / "whole" / file.name)
        assert scale_of(out / file.name) == SCALE
    assert run_all(files, out, score_scale=600).finished == run_all(files, out).skipped == 3


def test_a_blend_brings_the_old_scores_to_the_new_scale(tmp_path):
    source = saved(tmp_path, "a.psv", records("psv", SFENS[:1]))
    run(source, Constant(0.75), "first", score_scale=300)
    run(tmp_path / "first" / "a.psv", Constant(0.75), "second", blend=0.5)
    second = tmp_path / "first/second/a.psv"
    assert scores(second) == [pytest.approx(659, abs=1)]
    run(second, Constant(0.75), blend=0.5, as_hcpe3=True)
    assert read_hcpe3(second.parent / "out/a.hcpe3")[0][3] == pytest.approx(831, abs=1)


@pytest.mark.parametrize("simulations", [0, 1])
@pytest.mark.parametrize("value", [0.0, 0.99, 1.0])
def test_a_score_that_is_no_mate_never_becomes_one(tmp_path, value, simulations):
    source = saved(tmp_path, "a.psv", records("psv", SFENS[:1]))
    run(source, Constant(value), score_scale=10_000, simulations=simulations)
    assert abs(*scores(tmp_path / "out" / "a.psv")) == 29_999


def test_a_proven_mate_is_written_to_psv_as_yaneuraou_scores_one(tmp_path):
    source = saved(tmp_path, "a.psv", records("psv", [MATE_IN_3, MATED]))
    for options, mate in (({}, 32_000), ({"clip": 3000}, 3000)):
        run(source, simulations=16, **options)
        assert scores(tmp_path / "out" / "a.psv") == [mate, -mate]
