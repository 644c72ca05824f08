"""A shuffle replaces only its own pieces, notices changed inputs, and carries the scale along."""

from contextlib import nullcontext

import numpy as np
import pytest

from kifumill.data.shuffle import kernels
from kifumill.data.shuffle.job import Shuffle, shuffle
from kifumill.data.shuffle.publishing import PieceList
from kifumill.data.shuffle.state import State
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored
from tests.cases import CASES
from tests.kifumill.data.relabel.examples import DATA, SFENS, contents, records, run, saved, twin

RECORDS = records("psv", SFENS[:40])


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path, "a.psv", RECORDS)


def into_train(*files, **options):
    return shuffle(Shuffle(files, files[0].parent / "train.psv", **options))


def refused(complaint, *files, **options):
    before = contents(files[0].parent)
    with pytest.raises(KifumillError, match=complaint):
        into_train(*files, **options)
    assert contents(files[0].parent) == before


@pytest.mark.parametrize("split", [2, None])
def test_a_smaller_split_leaves_no_old_piece(source, tmp_path, split):
    into_train(source, split=5)
    own, test = saved(tmp_path, "train-2024.psv", b"mine"), saved(tmp_path, "t.psv", RECORDS[:10])
    into_train(source, saved(tmp_path, "more.psv", RECORDS[39:]), split=split, without=[test])
    pieces = set(tmp_path.glob("train*")) - {own}
    assert (len(pieces), sum(piece.stat().st_size for piece in pieces)) == (split or 1, 31 * 40)
    assert own.read_bytes() == b"mine"


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", ["train-001.psv", "train-002.psv"])
def test_a_users_file_with_a_pieces_name_is_kept(source, tmp_path, name, earlier):
    if earlier:
        into_train(source, split=3)
    own = saved(tmp_path, name, b"mine")
    refused(f"{name} is named like", source, split=2)
    into_train(source)
    assert own.read_bytes() == b"mine"


def test_the_pieces_of_other_inputs_are_kept_and_so_are_pieces_that_are_inputs(source, tmp_path):
    into_train(source, split=2)
    pieces = sorted(tmp_path.glob("train-*"))
    refused("from a shuffle of other inputs", other := saved(tmp_path, "b.psv", RECORDS), split=2)
    into_train(other)
    assert into_train(source, *pieces).written == 80
    assert sorted(tmp_path.glob("train-*")) == pieces


@pytest.mark.parametrize("stage", ["Counting", "Reading", "Writing"])
@pytest.mark.parametrize("name", ["a.psv", "t.psv"])
def test_an_input_that_is_rewritten_during_the_shuffle_is_noticed(source, tmp_path, stage, name):
    test, rewritten = saved(tmp_path, "t.psv", RECORDS), tmp_path / name

    def bar(title):
        rewrites = title.startswith(stage)
        return nullcontext(lambda *_: rewrites and twin(rewritten, rewritten, RECORDS[::-1]))

    job = Shuffle([source], tmp_path / "train.psv", without=[test])
    with pytest.raises(KifumillError, match=f"{name} changed while it was read"):
        shuffle(job, bar)
    assert not job.out.exists()
    assert shuffle(job).counts["excluded"] == 40


def test_a_killed_shuffle_does_not_go_on_with_another_file_of_equal_size_and_time(
    source, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(kernels, "gather", lambda *_: 1 / 0)
        into_train(source)
    into_train(twin(source, source, copies := np.repeat(RECORDS[:1], 40)))
    assert (tmp_path / "train.psv").read_bytes() == copies.tobytes()


def test_the_scale_of_relabelled_files_is_carried_along_and_not_mixed(source, tmp_path):
    run(source, out="one", score_scale=465)
    run(source, out="two")
    one, two, out = tmp_path / "one/a.psv", tmp_path / "two/a.psv", tmp_path / "train.psv"
    shuffle(job := Shuffle([one], out, split=2))
    assert list(map(marked_scale, job.pieces())) == [465, 465]
    shuffle(Shuffle(job.pieces(), out))
    assert marked_scale(out) == 465
    for other in (two, source):  # the latter has no mark
        with pytest.raises(KifumillError, match=r"at a scale of 465, and .* at 600"):
            shuffle(Shuffle([one, other], out))
    shuffle(Shuffle([source], out))
    assert marked_scale(out) is None


def test_skip_captures_refuses_second_scores_in_place_of_moves(tmp_path):
    source = saved(tmp_path, "a.psv", (CASES / "dual_label.psv").read_bytes())
    refused("leave out --skip-captures", source, skip_captures=True)
    assert into_train(source).written == 24


def test_the_stored_samples_still_read():
    listed = read_stored(DATA / "formats" / "shuffle-pieces-1.json", PieceList, 1)
    assert (listed.sources, [each[0] for each in listed.pieces]) == ([b"a.psv"], ["000", "001"])
    assert len(read_stored(DATA / "formats" / "shuffle-1-origins.json", State, 1).origins) == 64
    assert marked_scale(DATA / "formats" / "shuffled-1" / "train.psv") == 465
