"""The parts of a job make one whole set with one model, or say that they have not."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kifumill.data.relabel import device, job, model_choice, parts
from kifumill_core.formats.teacher.positions import PSV
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored
from tests.kifumill.data.relabel.examples import (
    CONFIG,
    DATA,
    Constant,
    Failing,
    contents,
    half_done_by_the_second_release,
    records,
    run,
    run_all,
    saved,
    twin,
)

RECORDS = records("psv")[:10]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for name in "bcd":
        saved(tmp_path / "data", f"{name}.psv", RECORDS)
    return tmp_path / "data"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Adds a model to a run. A model is the text of the one value that it gives."""
    monkeypatch.setattr(job, "read_model_to_play", lambda path: (path.read_bytes(), None))
    monkeypatch.setattr(device, "open_models", lambda models, *_: Constant(float(models[0])))
    monkeypatch.setattr(job, "compile_ahead", lambda _: None)
    folder = RunFolder.create(tmp_path / "run")

    def publish(value):
        (path := folder.model(len(folder.generations()))).write_text(str(value))
        return path

    return publish


def relabel(data, model, part=(0, 1), **options):
    order = job.Relabel([data], data.parent / "out", CONFIG, part=part, **options)
    return job.relabel(order, [data.parent / model], [-1])


def scores(data):
    return {path.stem: np.fromfile(path, PSV)["score"][0] for path in data.parent.glob("out/*.psv")}


def test_parts_keep_their_model_though_the_run_publishes(data, publish):
    publish(0.75)
    assert relabel(data, "run", (0, 2)).parts_left == [1]
    publish(0.25)
    assert relabel(data, "run", (1, 2)).parts_left == []
    assert scores(data) == dict.fromkeys("bcd", 659)
    assert not (data.parent / "out/.relabel/.plan").exists()


def test_a_job_without_parts_keeps_its_model_until_it_is_finished(data, publish, monkeypatch):
    publish(0.75)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(device, "open_models", lambda *_: Failing(0))
        relabel(data, "run")
    publish(0.25)
    for wanted in (659, -659):
        relabel(data, "run")
        assert scores(data) == dict.fromkeys("bcd", wanted)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("model", "another model, which was .*000000.onnx"),
        ("arrival", "a list of files that lacks a.psv"),
        ("removal", "a list of files that also has d.psv"),
        ("rewriting", "another input for c.psv"),
        ("options", "other options"),
        ("count", "--part I/2"),
    ],
)
def test_the_odd_part_is_refused_and_changes_nothing(data, publish, change, complaint):
    relabel(data, model := publish(0.75), (0, 2))
    before = contents(data.parent / "out")
    if change == "model":
        model = publish(0.25)
    elif change == "arrival":
        saved(data, "a.psv", RECORDS)
    elif change == "removal":
        (data / "d.psv").unlink()
    elif change == "rewriting":
        twin(data / "c.psv", data / "c.psv", RECORDS[::-1])
    part, clip = (1, 3 if change == "count" else 2), 99 if change == "options" else 30_000
    with pytest.raises(KifumillError, match=f"began with {complaint}"):
        relabel(data, model, part, clip=clip)
    assert contents(data.parent / "out") == before


def test_a_command_without_parts_may_finish_their_job_but_not_mix_into_it(data, publish):
    relabel(data, model := publish(0.75), (0, 2))
    with pytest.raises(KifumillError, match="another model"):
        relabel(data, publish(0.25))
    saved(data, "a.psv", RECORDS)
    assert relabel(data, model).finished == 2
    assert not (data.parent / "out/.relabel/.plan").exists()


@pytest.mark.parametrize("by_folder", [False, True])
def test_parts_that_start_at_the_same_moment_end_with_one_model(
    data, publish, monkeypatch, by_folder
):
    models, offer, together = (
        [publish(0.75), publish(0.25)],
        parts.Agreement._offer,
        threading.Barrier(2),
    )
    monkeypatch.setattr(parts.Agreement, "_offer", lambda self: (together.wait(60), offer(self))[1])
    if by_folder:
        monkeypatch.setattr(model_choice, "find_model", lambda _, found=models * 2: found.pop())
    with ThreadPoolExecutor(2) as pool:
        given = ["run"] * 2 if by_folder else models
        ends = [pool.submit(relabel, data, given[part], (part, 2)) for part in range(2)]
    errors = [end.exception() for end in ends if end.exception()]
    assert list(map(type, errors)) == ([] if by_folder else [parts.OtherPlanError])
    assert len(set(scores(data).values())) == 1 and (len(scores(data)) == 3) == by_folder


def test_a_second_round_replaces_the_first_only_once_it_is_whole(data, publish):
    first, second = publish(0.75), publish(0.25)
    for part in (0, 1, 0):  # the last of these leaves a plan that the other part never joins
        relabel(data, first, (part, 2))
    assert relabel(data, second, (1, 2)).parts_left == [0]
    assert scores(data) == dict.fromkeys("bcd", 659)
    relabel(data, second, (0, 2))
    assert scores(data) == dict.fromkeys("bcd", -659)


def test_a_file_that_arrives_between_two_reruns_is_not_left_out_in_silence(data, publish):
    model = publish(0.75)
    for part in (0, 1, 0):
        relabel(data, model, (part, 2))
    saved(data, "a.psv", RECORDS)
    with pytest.raises(KifumillError, match=r"lacks a\.psv"):
        relabel(data, model, (1, 2))
    shutil.rmtree(data.parent / "out/.relabel/.plan")
    assert [relabel(data, model, (part, 2)).parts_left for part in (1, 0)] == [[0], []]


def test_the_last_part_fails_if_the_set_is_not_whole(data, publish):
    relabel(data, model := publish(0.75), (0, 2))
    (data.parent / "out" / "b.psv").unlink()
    with pytest.raises(KifumillError, match=r"b\.psv is not made: run --part 0/2 again"):
        relabel(data, model, (1, 2))
    assert relabel(data, model, (0, 2)).parts_left == []


def test_a_part_that_failed_on_damage_in_its_pieces_fails_again(tmp_path, small_pieces):
    damaged = np.tile(records("psv"), 5)
    damaged["sfen"][64:76] = 255  # over 1% of one part's share, but not of the file
    source = saved(tmp_path, "a.psv", damaged)
    verdicts = [run(source, part=(part, 2)).damaged for part in (1, 0, 1)]
    assert verdicts == [[str(source)], [], [str(source)]]


def test_a_part_of_the_second_release_counts_as_a_plan(tmp_path, small_pieces):
    files = half_done_by_the_second_release(tmp_path)
    with pytest.raises(KifumillError, match="unfinished job with another model or other options"):
        run_all(files, tmp_path / "out", part=(1, 2), clip=99)


def test_the_stored_samples_still_read():
    plan = read_stored(DATA / "formats" / "relabel-plan-1.json", parts.Plan, 1)
    assert (plan.parts, [file.name for file in plan.files]) == (2, [b"a.psv", b"b.psv"])
    note = read_stored(DATA / "formats" / "relabel-models-1.json", model_choice.ModelNote, 1)
    assert note.choices == [parts.ModelChoice(b"/runs/a", b"/runs/a/models/000007.onnx")]
