import gzip
import zipfile

import pytest

from kifumill_core.formats.books.book_moves import (
    HEADER,
    BookEntry,
    BookMove,
    book_entries,
    position_key,
    read_book,
)
from kifumill_core.formats.text.kifu import NO_MOVE, Fault
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.notation import move_from_usi as code

START = position_key(START_SFEN)
BOOK = f"{HEADER}\nsfen {START_SFEN}\n7g7f 3c3d 45 20 310\n2g2f none -3 0 0\n"
MOVES = [
    BookMove(code("7g7f"), code("3c3d"), 45, 20, 310),
    BookMove(code("2g2f"), NO_MOVE, -3, 0, 0),
]


def entries(text):
    return list(book_entries(text.split("\n")))


@pytest.mark.parametrize(
    "data",
    [
        BOOK.encode(),
        BOOK.replace("\n", "\r\n").encode("utf-8-sig"),
        BOOK.replace("\n", " \n\n").encode("utf-16"),
        BOOK.replace(" ", "\t").replace("\n", "\n  ").encode(),
        BOOK.replace("45 20", "\uff14\uff15\u300020").replace("none", "None").encode(),
        BOOK.removeprefix(HEADER).strip().encode(),
    ],
)
def test_a_book_reads_the_same_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "a.db").write_bytes(data)
    [entry] = read_book(path)
    assert (entry.sfen, entry.ply, entry.moves, entry.comment) == (START, 1, MOVES, "")


def test_a_book_may_be_compressed_or_in_an_archive(tmp_path):
    (tmp_path / "a.db.gz").write_bytes(gzip.compress(BOOK.encode()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("readme.txt", "Not a book.")
        archive.writestr("book/a.db", BOOK)
    for name in ("a.db.gz", "a.zip"):
        assert list(read_book(tmp_path / name)) == [BookEntry(2, START, 1, MOVES)]


@pytest.mark.parametrize(
    ("line", "numbers"),
    [
        ("7g7f", (None, None, None)),
        ("7g7f resign 12", (12, None, None)),
        ("7g7f none none none 5", (None, None, 5)),
        ("7g7f none   5", (None, None, 5)),
        ("7g7f none 12  5", (12, None, 5)),
        ("7g7f none  3 ", (None, 3, None)),
        ("7g7f  none   +12  3  5", (12, 3, 5)),
    ],
)
def test_any_field_but_the_move_may_be_missing(line, numbers):
    [entry] = entries(f"sfen {START}\n{line}")
    assert (entry.ply, entry.moves) == (0, [BookMove(code("7g7f"), NO_MOVE, *numbers)])


def test_comments_stay_with_their_position_or_move():
    lines = [HEADER, "# NOE:1", "//top", f"sfen {START_SFEN}", "#平手", "7g7f none 0 0 1 #a", "//b"]
    [entry] = book_entries(lines)
    assert (entry.comment, entry.moves[0].comment) == ("top\n平手", "a\nb")


def test_hands_come_in_one_order():
    [entry] = entries("sfen 4k4/9/9/9/9/9/9/9/4K4 w 2pb10PR 7")
    assert entry.sfen == "4k4/9/9/9/9/9/9/9/4K4 w R10Pb2p"


def test_a_bad_line_is_named_and_moves_never_go_to_another_position():
    found = entries(f"1g1f\n{BOOK}7g7 none\n9g9f none 1.5\nsfen 9/9\n5g5f none 0 0 1")
    faults = [each.place for each in found if isinstance(each, Fault)]
    assert faults == ["line 1", "line 6", "line 7", "line 8"]
    assert [each.moves for each in found if isinstance(each, BookEntry)] == [MOVES]
