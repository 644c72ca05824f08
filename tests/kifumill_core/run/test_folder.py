import pytest

from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError


def test_a_run_that_is_made_among_other_files_says_so_once(tmp_path, caplog):
    RunFolder.create(tmp_path / "new")
    (tmp_path / "racing" / "shards").mkdir(parents=True)
    RunFolder.create(tmp_path / "racing")
    assert caplog.text == ""
    (tmp_path / "mine" / "models").mkdir(parents=True)
    (tmp_path / "mine" / "models" / "best.pt").touch()
    for _ in range(2):
        RunFolder.create(tmp_path / "mine")
    assert caplog.text.count("mine is not a run and is not empty (it holds 'models')") == 1


@pytest.mark.parametrize("name", ["checkpoints/100.npz", "models/latest.onnx"])
def test_no_run_is_made_where_it_would_delete_another_programs_files(tmp_path, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).touch()
    with pytest.raises(KifumillError, match="would delete or replace"):
        RunFolder.create(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
