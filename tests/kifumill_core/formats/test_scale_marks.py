"""Which scale a file is read at."""

import shutil
from pathlib import Path

import pytest

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher.scale_marks import scale_of
from kifumill_core.system.errors import KifumillError

STORED_MARK = Path(__file__).parents[2] / "data/formats/relabel-mark-1.json"


def relabelled(folder: Path, name: str) -> Path:
    """A file with the stored mark, which speaks of 1,200 bytes at a scale of 600."""
    for each in (folder / ".relabel" / name, (folder / name).parent):
        each.mkdir(parents=True, exist_ok=True)
    shutil.copy(STORED_MARK, folder / ".relabel" / name / "mark.json")
    (folder / name).write_bytes(bytes(1200))
    return folder / name


@pytest.mark.parametrize("name", ["a.psv", "a.bin", "a.pack", "a.PSV.xz"])
def test_yaneuraous_formats_default_to_600(tmp_path, name):
    assert (scale_of(tmp_path / name, None), scale_of(tmp_path / name, 465)) == (600, 465)


@pytest.mark.parametrize("name", ["a.hcpe", "a.hcpe3", "a.hcpe.gz", "a.csa"])
def test_other_formats_keep_dlshogis_scale(tmp_path, name):
    assert scale_of(tmp_path / name, None) == SCALE


def test_a_mark_comes_before_the_default_and_after_the_user(tmp_path):
    path = relabelled(tmp_path / "out", "day/1/a.hcpe")
    assert (scale_of(path, None), scale_of(path, 465)) == (600, 465)


def test_a_mark_holds_after_copying_linking_and_compressing(tmp_path):
    path = relabelled(tmp_path / "out", "a.hcpe")
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    (tmp_path / "link.hcpe").symlink_to(path)
    (tmp_path / "out/a.hcpe.xz").write_bytes(b"smaller")
    for name in ("copy/a.hcpe", "link.hcpe", "out/a.hcpe.xz"):
        assert scale_of(tmp_path / name, None) == 600


def test_a_mark_does_not_hold_for_another_file_of_that_name(tmp_path, caplog):
    path = relabelled(tmp_path, "a.hcpe")
    path.write_bytes(bytes(38))
    assert scale_of(path, None) == SCALE
    assert "scale of 600 is not used" in caplog.text


def test_a_damaged_mark_asks_for_the_scale(tmp_path):
    path = relabelled(tmp_path, "a.hcpe")
    (tmp_path / ".relabel/a.hcpe/mark.json").write_text("{")
    with pytest.raises(KifumillError, match="--score-scale"):
        scale_of(path, None)
    assert scale_of(path, 600) == 600
