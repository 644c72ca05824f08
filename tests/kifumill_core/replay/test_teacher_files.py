"""Teacher files as samples, sound or not."""

import dataclasses
import gzip

import numpy as np
import pytest

from kifumill_core.formats.teacher.positions import HCPE
from kifumill_core.replay.samples import encode, game_samples
from kifumill_core.replay.teacher_files import open_teacher_files
from kifumill_core.system.errors import KifumillError
from tests.games import random_game
from tests.learning import teacher_file

FORMATS = ["hcpe", "psv", "hcpe3"]


@pytest.fixture(scope="module")
def games():
    results = [("black", "resign"), ("white", "resign"), (None, "move_limit")]
    return [
        dataclasses.replace(random_game(seed, 50), winner=winner, ending=ending)
        for seed, (winner, ending) in enumerate(results)
    ]


def open_teacher_file(path, **options):
    (file,) = open_teacher_files([path], **options)
    return file


def everything(file):
    samples = file.read(np.arange(file.blocks))
    return encode(samples, np.zeros(samples.rows, np.bool_))


@pytest.mark.parametrize("extension", FORMATS)
def test_a_file_gives_its_games_positions_moves_and_results(tmp_path, games, extension):
    path = teacher_file(tmp_path / f"a.{extension}", games)
    found = everything(open_teacher_file(path, played_moves=True))
    wanted = encode(game_samples(games), np.zeros(150, np.bool_))
    np.testing.assert_array_equal(found.features[:, :704], wanted.features[:, :704])
    np.testing.assert_array_equal(found.results, wanted.results)
    next_history = wanted.features[1:50, 704:706].view(np.uint16).ravel()
    np.testing.assert_array_equal(found.policy_indices[:49] % 2187, next_history - 1)
    if extension == "hcpe3":
        visits = everything(open_teacher_file(path)).policy()
        np.testing.assert_allclose(visits, wanted.policy(), atol=1e-4)


def test_the_score_scale_sets_the_values(tmp_path, games):
    path = teacher_file(tmp_path / "a.hcpe", games)
    scores = np.fromfile(path, HCPE)["score"]
    found = everything(open_teacher_file(path, scale=600)).search_values
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-scores / 600)), atol=1e-6)


def test_bad_records_are_left_out_and_counted_and_one_with_no_move_is_kept(tmp_path, games, caplog):
    records = np.fromfile(path := teacher_file(tmp_path / "a.hcpe", games), HCPE)
    records["position"][3], records["move"][4], records["result"][5] = 255, 1, 3
    records["move"][0] = 0
    records.tofile(path)
    found = everything(file := open_teacher_file(path))
    file.report_faults()
    assert (found.rows, found.moves.target_count) == (147, 146)
    assert "3 of the 150 records read are illegal or unreadable" in caplog.text


@pytest.mark.parametrize(("extension", "rows"), [("hcpe", 149), ("psv", 149), ("hcpe3", 100)])
def test_a_file_that_is_cut_short_gives_what_is_whole_and_warns(
    tmp_path, games, caplog, extension, rows
):
    path = teacher_file(tmp_path / f"a.{extension}", games)
    path.write_bytes(path.read_bytes()[:-3])
    assert everything(open_teacher_file(path)).rows == rows
    assert "is cut short or damaged" in caplog.text


@pytest.mark.parametrize("extension", FORMATS)
def test_a_file_of_another_kind_is_refused(tmp_path, games, extension):
    other = teacher_file(tmp_path / ("b.hcpe" if extension == "psv" else "b.psv"), games)
    path = tmp_path / f"a.{extension}"
    for data, cause in (
        (b"", "holds no position"),
        (bytes(5000), "all zero"),
        (other.read_bytes(), "check its extension"),
        (gzip.compress(other.read_bytes()), "check its extension"),
    ):
        path.write_bytes(data)
        with pytest.raises(KifumillError, match=cause):
            open_teacher_file(path)


def test_only_a_file_of_a_known_extension_is_opened(tmp_path):
    (tmp_path / "a.hcp").touch()
    (tmp_path / "folder.hcpe").mkdir()
    for name, message in (("a.hcp", "is not a"), ("folder.hcpe", "plain"), ("b.psv", "No such")):
        with pytest.raises(KifumillError, match=message):
            open_teacher_file(tmp_path / name)
