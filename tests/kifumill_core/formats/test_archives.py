import bz2
import io
import locale
import lzma
import random
import tarfile
from contextlib import suppress

import pytest

from kifumill_core.formats.packing import archives
from kifumill_core.formats.packing.archives import (
    BombError,
    CutShortError,
    UnreadableError,
    content_extension,
    members,
)
from tests.cases import CASES
from tests.kifumill_core.formats.packing import COMPRESSIONS, packed

NOISE = random.Random(1).randbytes(700_000)
FILES = {"2024/a.csa": b"PI\n+\n", "2024/棋譜.PSV": NOISE, "empty.kif": b""}
ARCHIVES = [".zip", ".7z", ".tar", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst", ".tgz"]


def contents(path):
    return [(each.name, each.extension, each.stream.read()) for each in members(path)]


def write(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("ending", ["", *COMPRESSIONS])
def test_a_plain_or_compressed_file_is_one_member_even_when_joined(tmp_path, ending):
    compress = COMPRESSIONS.get(ending, bytes)
    path = write(tmp_path / f"a.PSV{ending}", compress(NOISE) + compress(b"more"))
    for member in members(path):
        assert (member.name, member.label, member.extension) == ("a.PSV", str(path), ".psv")
        assert member.stream.read() == NOISE + b"more"
        assert member.bytes_done() == path.stat().st_size
    assert content_extension(path) == ".psv"


@pytest.mark.parametrize("ending", ARCHIVES)
def test_an_archive_gives_its_files_in_order(tmp_path, ending):
    path = write(tmp_path / f"games{ending}", packed(ending, FILES))
    whole = [("a.csa", ".csa", b"PI\n+\n"), ("棋譜.PSV", ".psv", NOISE), ("empty.kif", ".kif", b"")]
    assert contents(path) == whole
    assert [each.label for each in members(path)] == [f"{path}/{name}" for name in FILES]
    assert content_extension(path) is None


@pytest.mark.parametrize("inner", [".zip", ".7z", ".tar"])
def test_packing_may_be_nested_up_to_a_limit(tmp_path, inner):
    data = packed(".tar.gz", {f"in{inner}": packed(inner, {"a.csa.xz": lzma.compress(b"PI")})})
    assert contents(write(tmp_path / "out.tar.gz", data)) == [("a.csa", ".csa", b"PI")]
    with pytest.raises(BombError, match="packed over 4 times"):
        contents(write(tmp_path / "out.tar.gz.bz2", bz2.compress(data)))


def test_names_are_only_labels_and_links_are_no_members(tmp_path):
    path = tmp_path / "inside" / "a.tar"
    path.parent.mkdir()
    with tarfile.open(path, "w") as archive:
        link = tarfile.TarInfo("link.csa")
        link.type, link.linkname = tarfile.SYMTYPE, str(path)
        archive.addfile(link)
        for name in ("../up.csa", f"{tmp_path}/root.csa", "./\x1b[2J.csa", "__MACOSX/._a.csa"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert [each[:2] for each in contents(path)] == [
        ("up.csa", ".csa"),
        ("root.csa", ".csa"),
        ("?[2J.csa", ".csa"),
        ("._a.csa", "hidden"),
    ]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


@pytest.mark.parametrize("encoding", ["cp932", "utf-8"])
def test_a_zip_that_does_not_say_how_its_names_are_encoded_keeps_them(tmp_path, encoding):
    stand_in = "N" * len(name := "棋譜".encode(encoding))
    data = packed(".zip", {f"{stand_in}.kif": b"x"}).replace(stand_in.encode(), name)
    assert contents(write(tmp_path / "a.zip", data)) == [("棋譜.kif", ".kif", b"x")]


@pytest.mark.parametrize("ending", [".gz", ".xz", ".zst", ".tar", ".tar.gz", ".tar.zst"])
def test_a_truncated_file_gives_what_it_has_and_says_so(tmp_path, ending):
    data = COMPRESSIONS[ending](NOISE) if ending in COMPRESSIONS else packed(ending, {"a": NOISE})
    path, got = write(tmp_path / f"a{ending}", data[:-30_000]), bytearray()
    with pytest.raises(CutShortError, match="is truncated"):
        for member in members(path):
            while block := member.stream.read1():
                got += block
    assert len(got) > 500_000 and NOISE.startswith(got)


@pytest.mark.parametrize("ending", [".gz", ".xz", ".bz2", ".zst", ".zip", ".7z", ".tar.gz"])
def test_damage_is_an_error_that_names_the_file(tmp_path, ending):
    data = COMPRESSIONS[ending](NOISE) if ending in COMPRESSIONS else packed(ending, {"a": NOISE})
    for damaged in (data[:1000] + bytes(8) + data[1008:], b"something else" * 99):
        with pytest.raises(UnreadableError, match=f"cannot unpack .*a{ending}"):
            contents(write(tmp_path / f"a{ending}", damaged))


@pytest.mark.parametrize("header", [b"x" * 512, bytes(512)])
def test_a_damaged_tar_header_is_not_taken_for_the_end(tmp_path, header):
    data = packed(".tar", {"a": b"1", "b": NOISE})
    with pytest.raises(UnreadableError):
        contents(write(tmp_path / "a.tar", data[:1024] + header + data[1536:]))


@pytest.mark.parametrize("ending", [".gz", ".zst", ".zip", ".7z", ".tar.gz"])
def test_a_bomb_is_refused_even_if_its_members_are_not_read(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(archives, "FREE_BYTES", 1 << 16)
    zeros = bytes(1 << 22)
    data = COMPRESSIONS[ending](zeros) if ending in COMPRESSIONS else packed(ending, {"a": zeros})
    path = write(tmp_path / f"a{ending}", data)
    with pytest.raises(BombError, match="over 200 times its size"):
        list(members(path)) if ending == ".tar.gz" else contents(path)


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_no_damage_to_a_later_stream_goes_unnoticed(tmp_path, ending):
    first, second = (COMPRESSIONS[ending](part) for part in (b"one", b"two"))
    harmed = [second[:size] for size in range(1, len(second))] + [b"junk" * 9]
    for at, byte in enumerate(second):
        harmed += [second[:at] + bytes([other]) + second[at + 1 :] for other in (0, byte ^ 0x10)]
    for rest in harmed:
        with suppress(UnreadableError):  # some bytes, such as gzip's date, mean nothing
            assert contents(write(tmp_path / f"a{ending}", first + rest))[0][2] == b"onetwo"


@pytest.mark.parametrize("zeros", [4, 40_000])
@pytest.mark.parametrize("ending", [".xz", ".bz2", ".gz"])
def test_padding_between_and_after_streams_hides_none(tmp_path, ending, zeros):
    parts = [b"one", b"", bytes(600_000), b"two"]
    data = b"".join(COMPRESSIONS[ending](part) + bytes(zeros) for part in parts)
    assert contents(write(tmp_path / f"a{ending}", data))[0][2] == b"".join(parts)


def test_xz_padding_comes_in_fours(tmp_path):
    with pytest.raises(UnreadableError, match="padding"):
        contents(write(tmp_path / "a.xz", lzma.compress(b"one") + bytes(3)))


def test_the_skippable_frames_of_pzstd_hide_nothing(tmp_path):
    frame = b"\x50\x2a\x4d\x18\4\0\0\0size" + COMPRESSIONS[".zst"](b"one")
    assert contents(write(tmp_path / "a.zst", frame * 2))[0][2] == b"oneone"


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_a_compressed_file_of_no_bytes_is_truncated(tmp_path, ending):
    with pytest.raises(CutShortError):
        contents(write(tmp_path / f"a{ending}", b""))


def test_a_7z_keeps_its_japanese_names_in_the_c_locale():
    packed(".7z", {})  # which skips the test without libarchive
    before = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C")
    try:
        ((name, extension, content),) = contents(CASES / "japanese_names.7z")
        assert locale.nl_langinfo(locale.CODESET) != "UTF-8"
    finally:
        locale.setlocale(locale.LC_CTYPE, before)
    assert (name, extension) == ("対局.csa", ".csa") and b"+7776FU" in content
