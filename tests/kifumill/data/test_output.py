"""An export replaces a folder of games only if that is as an export left it."""

from pathlib import Path

import pytest

from kifumill.data.output import FolderMark, write_apart
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import read_stored


@pytest.mark.parametrize("exported", [False, True])
def test_games_that_a_user_numbered_or_annotated_are_kept(tmp_path, exported):
    path = tmp_path / "out.kif"
    if exported:
        write_apart(path, [b"1", b"2"])
    path.mkdir(exist_ok=True)
    (path / "000001.kif").write_bytes(b"my notes")
    with pytest.raises(KifumillError, match="choose another name"):
        write_apart(path, [b"3", b"4"])
    assert (path / "000001.kif").read_bytes() == b"my notes"


def test_the_stored_sample_still_reads():
    sample = Path(__file__).parents[2] / "data" / "formats" / "export-folder-1.json"
    assert [len(each) for each in read_stored(sample, FolderMark, 1).listings] == [64]
