import io

import pytest

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import LONGEST_LINE, decode_lines, read_text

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


def test_a_large_binary_file_is_refused_without_being_read_through():
    stream = io.BytesIO(bytes(range(256)) * 20_000)
    with pytest.raises(KifumillError, match="x is not a text file"):
        next(decode_lines(stream, "x"))
    assert stream.tell() <= 1 << 20


@pytest.mark.parametrize("encoding", ["utf-8", "cp932", "euc_jp", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "[search]\nsimulations = 32 # 回",
        "[search]\n\u3000simulations = 32",
        '[selfplay]\nopenings = "定跡.sfen"',
        "startpos",
        "N+羽生\nPI\n+",
        "PI\n+\n+7776FU\n'**評価値=30",
        "▲７六歩",
    ],
)
def test_short_files_are_read_rightly(encoding, text):
    assert list(decode_lines(io.BytesIO(text.encode(encoding)), "x")) == text.split("\n")


def test_a_character_and_a_line_ending_may_straddle_two_blocks():
    lines = ["先手"] * 140_000  # of 8 bytes each, so that the padding moves the blocks' edges
    for padding in ("", "a", "abcdefg"):
        data = "\r\n".join([padding, *lines]).encode()
        assert list(decode_lines(io.BytesIO(data), "x")) == [padding, *lines]


def test_a_line_without_end_is_refused_early():
    stream = io.BytesIO(b"a" * 8 * LONGEST_LINE)
    with pytest.raises(KifumillError, match="a line of over 1,048,576"):
        next(decode_lines(stream, "x"))
    assert stream.tell() <= 2 * LONGEST_LINE


@pytest.mark.parametrize(
    ("encoding", "broken", "cause"),
    [
        ("utf-8", b"\xe5\xb1", "line 4: this is not UTF-8, but line 1 is"),
        ("cp932", b"\x90", "line 4: some bytes are not Shift_JIS"),
        ("cp932", b"\xff", "line 4: some bytes are not Shift_JIS"),
    ],
)
def test_bytes_that_do_not_fit_are_named_by_line(caplog, encoding, broken, cause):
    data = TEXT.encode(encoding) + broken + b"\nend\n"
    assert list(decode_lines(io.BytesIO(data), "x", quiet=True))[4] == "end"
    assert not caplog.messages
    list(decode_lines(io.BytesIO(data), "x"))
    (message,) = caplog.messages
    assert message.startswith(f"x, {cause}")


def test_misfits_after_the_first_block_are_named_and_then_counted(caplog):
    data = (b"a" * 1023 + b"\n") * 1024 + "先手\n".encode("cp932") * 12
    list(decode_lines(io.BytesIO(data), "x"))
    assert caplog.messages[0].startswith("x, line 1025: some bytes are not UTF-8")
    assert caplog.messages[10:] == ["x has 2 more such lines"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp932", "euc_jp", "utf-16"])
def test_a_sound_file_gets_no_warning(caplog, encoding):
    list(decode_lines(io.BytesIO("先手：羽生\nﾃｽ\n1 ７六歩(77)".encode(encoding)), "x"))
    assert not caplog.messages


@pytest.mark.parametrize("nuls", [1, 4096])
def test_a_nul_is_named_by_line(nuls):
    with pytest.raises(KifumillError, match="line 301 has a NUL"):
        list(decode_lines(io.BytesIO(TEXT.encode() * 100 + bytes(nuls) + b"\n"), "x"))
