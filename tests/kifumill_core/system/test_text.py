import pytest

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import read_text

TEXT = "先手：髙橋\n\n   1 ７六歩(77)\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp932", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_every_way_of_saving_reads_alike(tmp_path, encoding, newline):
    (tmp_path / "x").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "x") == TEXT


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("先手：羽生".encode("euc_jp"), "先手：羽生\n"),
        (b"\n" * 100_000 + "先手".encode("cp932"), "\n" * 100_000 + "先手\n"),
        (TEXT.encode("cp932") + b"\x90", TEXT + "\ufffd\n"),
        (TEXT.encode() + b"\xe5", TEXT + "\ufffd\n"),
        ("a\n".encode("utf-8-sig") * 2 + b"b\x1a", "a\na\nb\n"),
        (b"", ""),
    ],
    ids=["euc", "late", "cut shift_jis", "cut utf-8", "joined", "empty"],
)
def test_awkward_files_keep_their_text(tmp_path, data, text):
    (tmp_path / "x").write_bytes(data)
    assert read_text(tmp_path / "x") == text


@pytest.mark.parametrize(
    ("name", "cause"), [("binary", "not a text file"), ("gone", "cannot read"), ("", "folder")]
)
def test_what_is_no_text_is_refused(tmp_path, name, cause):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    with pytest.raises(KifumillError, match=cause):
        read_text(tmp_path / name)


def test_a_large_binary_file_is_refused_without_being_read_through(tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(bytes(range(256)) * 1000)
    monkeypatch.setattr("kifumill_core.system.text._count_misfits", pytest.fail)
    with pytest.raises(KifumillError, match="not a text file"):
        read_text(tmp_path / "x")
