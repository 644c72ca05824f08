"""Books of any size and kind. The oracle for the binary formats is cshogi."""

import gzip
import lzma
import os
import struct
import zipfile

import cshogi
import numpy as np
import pytest

from kifumill_core.formats.books import index_cache, indexing
from kifumill_core.formats.books.openings import OpeningBook, load_openings
from kifumill_core.records.game import Opening
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.system.errors import KifumillError
from tests.books import MATED, SFENS, write_book

KINDS = {
    ".hcp": cshogi.HuffmanCodedPos,
    ".hcpe": cshogi.HuffmanCodedPosAndEval,
    ".psv": cshogi.PackedSfenValue,
}
FEW = [Opening(sfen) for sfen in SFENS[:20]]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(index_cache, "cache_root", lambda: folder)
    return folder / "openings"


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(indexing, "CHECKED_WHOLE", 10)


def packed(extension, sfens):
    records = np.zeros(len(sfens), KINDS[extension])
    for index, sfen in enumerate(sfens):
        board = cshogi.Board(sfen)
        if extension == ".psv":
            board.to_psfen(records[index]["sfen"])
        else:
            board.to_hcp(records[index]["hcp"])
    return records


def every(book):
    return [book.get(number) for number in range(len(book))]


@pytest.mark.parametrize("checked_whole", [10, 100])
@pytest.mark.parametrize("extension", KINDS)
def test_binary_files_serve_as_roots_plain_or_compressed(
    tmp_path, monkeypatch, caplog, extension, checked_whole
):
    monkeypatch.setattr(indexing, "CHECKED_WHOLE", checked_whole)
    data = packed(extension, SFENS[:20]).tobytes()
    for suffix, pack in (("", bytes), (".xz", lzma.compress)):
        (path := tmp_path / f"x{extension}{suffix}").write_bytes(pack(data))
        assert every(OpeningBook(path)) == FEW
        path.write_bytes(pack(data[:-1]))
        caplog.clear()
        assert every(OpeningBook(path)) == FEW[:-1]
        assert "record 20: the file is cut short" in caplog.text


def test_a_psv_root_keeps_its_move_number(tmp_path):
    records = packed(".psv", [START_SFEN])
    records["gamePly"] = 57
    records.tofile(tmp_path / "x.bin")
    assert load_openings(tmp_path / "x.bin") == [Opening(START_SFEN.replace("- 1", "- 57"))]


def test_a_yaneuraou_book_gives_its_sfen_lines(tmp_path):
    unnumbered = f"sfen {START_SFEN[:-1]}0"
    lines = ["#YANEURAOU-DB2016 1.00", f"sfen {SFENS[5]}", "5c5d none -5 20 1", unnumbered, "5g5f"]
    assert load_openings(write_book(tmp_path / "x.db", lines)) == [FEW[5], Opening(START_SFEN)]


def ybb(sfens, flags=0):
    """With one move for each position, which is at move 7."""
    move = bytes(6 if flags else 4)
    entries = [
        record["sfen"].tobytes() + struct.pack("<QHH", len(move) * index, 7, 1)
        for index, record in enumerate(packed(".psv", sfens))
    ]
    header = b"YANE-BINBOOK-V1\0" + struct.pack("<QQ", len(sfens), flags)
    return header + b"".join(entries) + move * len(sfens)


@pytest.mark.parametrize(("checked_whole", "flags"), [(10, 0), (100, 1)])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".xz", lzma.compress)])
def test_a_ybb_book_gives_its_positions(tmp_path, monkeypatch, checked_whole, flags, suffix, pack):
    monkeypatch.setattr(indexing, "CHECKED_WHOLE", checked_whole)
    data, path = ybb(SFENS[:20], flags), tmp_path / f"x.ybb{suffix}"
    path.write_bytes(pack(data))
    roots = [Opening(f"{sfen[:-1]}7") for sfen in SFENS[:20]]
    assert every(OpeningBook(path)) == every(OpeningBook(tmp_path)) == roots
    for harmed, cause in (
        (data[:500], "cut short after 10 of its 20 positions"),
        (data[32:], "does not begin as a .ybb book"),
        (data.replace(b"-V1", b"-V2"), "newer kind"),
        (ybb(SFENS[:20], flags=2), "newer kind"),
    ):
        path.write_bytes(pack(harmed))
        with pytest.raises(KifumillError, match=cause):
            OpeningBook(path)


def test_bad_entries_are_counted_again_from_a_kept_index(tmp_path, caplog, cache):
    path = write_book(tmp_path / "x.sfen", ["nonsense"] * 12 + SFENS[:400])
    for _ in range(2):
        caplog.clear()
        book = OpeningBook(path)
        assert (len(book), book.get(0), len(list(cache.iterdir()))) == (400, FEW[0], 1)
        assert "x.sfen, line 10: " in caplog.messages[9]
        assert caplog.messages[10:] == [f"{path}: left out 12 of its 412 entries as bad"]


def test_a_large_book_that_is_rewritten_in_use_is_noticed(tmp_path, large):
    packed(".hcp", SFENS[:20]).tofile(path := tmp_path / "x.hcp")
    book = OpeningBook(path)
    os.utime(path, (1, 1))
    assert book.get(3) == FEW[3]
    packed(".hcp", SFENS[20:40]).tofile(path)
    with pytest.raises(KifumillError, match="rewritten while in use"):
        book.get(3)


def test_archives_and_folders_give_their_files_in_order_and_name_the_rest(tmp_path, caplog, large):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("one.sfen", SFENS[0])
        archive.writestr("two.hcp.gz", gzip.compress(packed(".hcp", SFENS[1:3]).tobytes()))
        archive.writestr("in/three.csa", "PI\n+\n%CHUDAN\n")
        archive.writestr("readme.txt", "Openings")
    packed(".hcpe", SFENS[3:19]).tofile(tmp_path / "b.hcpe")
    (tmp_path / "c.sfen.gz").write_bytes(gzip.compress(SFENS[19].encode()))
    (tmp_path / "Thumbs.db").write_bytes(bytes(8))
    assert every(OpeningBook(tmp_path)) == [*FEW[:3], Opening(START_SFEN), *FEW[3:]]
    assert "passed over files of other kinds: 1 .db, 1 .txt" in caplog.text


@pytest.mark.slow
def test_a_huge_file_is_opened_without_being_read(tmp_path, cache, caplog):
    """A sparse 32 GB, in which only the head, the spot checks and the last root are positions."""
    count, (root,) = 2**30, packed(".hcp", SFENS[:1])
    with (tmp_path / "x.hcp").open("wb") as file:
        for number in (*range(8, 2048), *range(0, count, count // 16), count - 1):
            os.pwrite(file.fileno(), root.tobytes(), 32 * number)
    book = OpeningBook(tmp_path / "x.hcp")
    assert (len(book), book.get(count - 1), book.get(7)) == (count, FEW[0], None)
    assert "x.hcp, record 8: these bytes are no position" in caplog.text
    assert not cache.exists()
    with pytest.raises(KifumillError, match="hardly any"):
        book.draw(0.123)


def test_a_large_book_skips_and_counts_what_cannot_be_played(tmp_path, caplog, large):
    lines = ["# mine", "startpos moves 7g7e", MATED, "startpos moves 7g7f 3c3d", *SFENS[:20]]
    book = OpeningBook(write_book(tmp_path / "x.sfen", lines), max_plies=2)
    assert every(book) == [None, None, None, *FEW]
    book.log_skipped()
    assert "x.sfen, line 2: move 1, 7g7e, is illegal" in caplog.text
    assert "skipped start positions: 1 bad, 1 already over, 1 too long" in caplog.text
    assert book.draw(0.0) == book.draw(0.0) and book.draw(0.0) in FEW
    sample = load_openings(book.path, sample=5, seed=1)
    assert len(sample) == 5 and sample != load_openings(book.path, sample=5, seed=2)


def test_a_large_file_of_another_format_is_refused_at_once(tmp_path, large):
    packed(".psv", SFENS[:32]).tofile(tmp_path / "x.hcp")
    with pytest.raises(KifumillError, match=r"x\.hcp is not HCP"):
        OpeningBook(tmp_path / "x.hcp")


def test_releases_that_share_a_cache_keep_each_others_indexes(tmp_path, cache, monkeypatch):
    path = write_book(tmp_path / "x.sfen", SFENS[:400])
    OpeningBook(path)
    monkeypatch.setattr(index_cache, "INDEX_FORMAT", indexing.INDEX_FORMAT + 1)
    OpeningBook(path)
    assert len(list(cache.glob("*/records"))) == 2


def test_text_is_indexed_once_and_again_if_it_or_its_index_changes(tmp_path, cache, monkeypatch):
    builds, write = [], index_cache.write_index
    monkeypatch.setattr(index_cache, "write_index", lambda *a: builds.append(a) or write(*a))
    path = write_book(tmp_path / "x.sfen", [MATED, *SFENS[:400]])
    first, again = OpeningBook(path), OpeningBook(path)
    assert (len(builds), len(again), again.id, again.get(0)) == (1, 400, first.id, FEW[0])
    next(cache.glob("*/lines")).write_bytes(b"cut")
    assert OpeningBook(path).get(19) == FEW[19] and len(builds) == 2
    changed = OpeningBook(write_book(path, SFENS[1:400]))
    assert (changed.get(0), len(list(cache.iterdir()))) == (FEW[1], 1)
    assert changed.id != first.id
    (tmp_path / "copy.gz").write_bytes(gzip.compress(path.read_text().encode("utf-16")))
    assert OpeningBook(tmp_path / "copy.gz").id == changed.id
