import os
import tempfile

import pytest

from kifumill_core.jit import folders
from kifumill_core.jit.folders import cache_folders

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_folders", [])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("KIFUMILL_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "kifumill"


def test_the_users_own_folder_is_private(home):
    assert cache_folders() == [home] and home.stat().st_mode & 0o077 == 0


def test_a_named_folder_that_cannot_be_opened_is_reported(home, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KIFUMILL_CACHE", str(tmp_path / "file" / "cache"))
    assert cache_folders() == [home] and "cannot open KIFUMILL_CACHE" in caplog.text


@pytest.mark.parametrize(
    "flaw", ["open", *(pytest.param(flaw, marks=needs_root) for flaw in ("owner", "link"))]
)
def test_a_folder_that_another_can_change_is_used_only_if_named(
    home, tmp_path, monkeypatch, caplog, flaw
):
    temporary = tmp_path / f"kifumill-{os.getuid()}"
    for folder in (home, temporary):
        folder.symlink_to(tmp_path) if flaw == "link" else folder.mkdir()
        folder.chmod(0o777) if flaw == "open" else os.lchown(folder, 54321, -1)
    (chosen,) = cache_folders()
    assert chosen not in (home, temporary) and caplog.text.count("another user can change") == 2

    monkeypatch.setattr(folders, "_folders", [])
    monkeypatch.setenv("KIFUMILL_CACHE", str(home))
    assert cache_folders() == [home]
