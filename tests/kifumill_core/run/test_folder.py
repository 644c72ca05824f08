from kifumill_core.run.folder import RunFolder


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
