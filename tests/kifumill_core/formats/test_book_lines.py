"""Looking up a .db book's moves, and drawing its likely lines."""

import gzip
from collections import Counter

import pytest

from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.formats.books import lookup
from kifumill_core.formats.books.likely_lines import LikelyLines
from kifumill_core.formats.books.lookup import BookLookup
from kifumill_core.formats.books.openings import book_of, match_openings
from kifumill_core.formats.books.roots import play_line
from kifumill_core.shogi.notation import START_SFEN, move_to_usi
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError
from tests.books import SFENS, db_lines, write_book

TREE = {
    "startpos": ["7g7f 3c3d 10 1 60", "2g2f none 50 1 40", "1g1f none 0 1 0"],
    "startpos moves 7g7f": ["3c3d none 0 1 1", "8c8d none -20 1 1"],
    "startpos moves 1g1f": ["3c3d none 0 1 1"],
}
HANDICAP = "lnsgkgsnl/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"


def moves_at(book, line):
    return [move_to_usi(move.code) for move in book.moves(play_line(line))]


def usi(opening):
    return " ".join(map(move_to_usi, opening.moves))


def lines_of(tmp_path, entries):
    return LikelyLines(write_book(tmp_path / "x.db", db_lines(entries)))


def test_every_position_of_an_unsorted_book_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "_BLOCK_BYTES", 1000)
    entries = {sfen: Position(sfen).legal_moves()[-3:] for sfen in SFENS[:200]}
    book = BookLookup(write_book(tmp_path / "x.db", db_lines(entries)))
    assert len(book) == 200
    assert {sfen: moves_at(book, sfen) for sfen in entries} == entries
    assert not any(moves_at(book, sfen) for sfen in SFENS[200:250])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.db", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("x.db", lambda text: text.replace("\n", "\r").strip().encode()),
        ("x.db", lambda text: text.replace(" ", "\t").replace("\n", " \n  ").encode()),
        ("x.db", lambda text: text.replace("\n", " // 定跡 a/b\n#表/裏\n").encode("cp932")),
        ("x.db", lambda text: text.encode("utf-16")),
        ("x.db", lambda text: text.replace(" ", "\u3000").encode()),
        ("x.db.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_a_book_reads_the_same_however_it_was_saved(tmp_path, name, save):
    (path := tmp_path / name).write_bytes(save("\n".join(db_lines(TREE)) + "\n"))
    book = BookLookup(path, pytest.fail)
    assert len(book) == 3
    for line, moves in TREE.items():
        assert moves_at(book, line) == [move.split()[0] for move in moves]


def test_hands_tell_positions_apart_in_any_order_and_move_numbers_only_break_ties(tmp_path):
    board = "4k4/9/9/9/9/9/9/9/4K4 b"
    lines = [
        f"sfen {board} PG 9",
        "P*5e",
        f"sfen {board} GP 3",
        "G*5e",
        f"sfen {board} S 0",
        "S*5e",
    ]
    book = BookLookup(write_book(tmp_path / "x.db", lines))
    found = [moves_at(book, f"{board} {rest}") for rest in ("GP 1", "GP 3", "S 7", "N 1")]
    assert found == [["P*5e"], ["G*5e"], ["S*5e"], []]


def test_a_position_is_found_with_the_colours_swapped(tmp_path):
    lines = ["sfen 3k5/9/1+p7/2P4+R+B/9/9/9/9/4K4 b G2p 5", "7d7c+ 6a5a", "G*2b"]
    book = BookLookup(write_book(tmp_path / "x.db", lines))
    first, second = book.moves(Position("4k4/9/9/9/9/+b+r4p2/7+P1/9/5K3 w 2Pg 8"))
    assert list(map(move_to_usi, [first.code, first.ponder, second.code])) == [
        "3f3g+",
        "4i5i",
        "G*8h",
    ]


def test_bad_moves_are_left_out_and_named_once(tmp_path):
    path, warnings = (
        write_book(tmp_path / "x.db", db_lines({"startpos": ["7g7e", "what", "2g2f"]})),
        [],
    )
    book = BookLookup(path, warnings.append)
    assert moves_at(book, "startpos") == moves_at(book, "startpos") == ["2g2f"]
    assert len(warnings) == 2 and "'what'" in warnings[0] and "7g7e is illegal" in warnings[1]


def test_a_book_that_is_rewritten_in_place_is_noticed(tmp_path):
    book = BookLookup(path := write_book(tmp_path / "x.db", db_lines(TREE)))
    write_book(path, ["# a new first line", *db_lines(TREE)])
    with pytest.raises(KifumillError, match="rewritten while in use"):
        book.moves(Position())


@pytest.mark.parametrize("data", [b"", b"#YANEURAOU-DB2016 1.00\n", b"SQLite format 3\0\x10/\xff"])
def test_a_file_that_is_no_book_is_refused(tmp_path, data):
    (path := tmp_path / "x.db").write_bytes(data)
    with pytest.raises(KifumillError, match=r"has no sfen line|is not a text file"):
        BookLookup(path)


def test_lines_are_drawn_by_counts_or_else_by_scores(tmp_path):
    lines = lines_of(tmp_path, TREE)
    drawn = Counter(usi(lines.draw(number / 3000, 320)) for number in range(3000))
    shares = {line: count / 3000 for line, count in drawn.items()}
    assert shares == pytest.approx({"7g7f 3c3d": 0.4, "7g7f 8c8d": 0.2, "2g2f": 0.4}, abs=0.03)


def test_a_line_stops_short_of_a_repetition_a_mate_and_half_the_move_limit(tmp_path):
    moves = ["5i5h", "5a5b", "5h5i", "5b5a"]
    cycle = {" ".join(["startpos moves", *moves[:ply]]): [moves[ply]] for ply in range(4)}
    lines = lines_of(tmp_path, cycle)
    assert (usi(lines.draw(0, 320)), usi(lines.draw(0, 5))) == ("5i5h 5a5b 5h5i", "5i5h 5a5b")
    assert not lines_of(tmp_path, {"4k4/9/4P4/9/9/9/9/9/4K4 b G 1": ["G*5b"]}).draw(0, 320).moves


def test_a_book_without_the_usual_start_begins_where_no_move_leads(tmp_path):
    lines = lines_of(tmp_path, {f"{HANDICAP} moves 5a6b": ["7g7f"], HANDICAP: ["5a6b"]})
    assert {(line.sfen, usi(line)) for line in lines.sample(5, 0, 320)} == {(HANDICAP, "5a6b 7g7f")}


def test_a_match_gets_each_line_once_and_hears_of_too_few(tmp_path, caplog):
    path = write_book(tmp_path / "x.db", db_lines(TREE))
    lines = match_openings(path, 10, 1, SelfPlaySettings(opening_order="likely"))
    assert sorted(map(usi, lines)) == ["2g2f", "7g7f 3c3d", "7g7f 8c8d"]
    assert "only 3 likely lines" in caplog.text


def test_only_the_likely_order_follows_moves(tmp_path):
    path = write_book(tmp_path / "x.db", db_lines(TREE))
    assert not any(each.moves for each in match_openings(path, 10, 1, SelfPlaySettings()))
    assert not book_of(SelfPlaySettings(openings=str(path))).draw(0.5).moves
    assert book_of(SelfPlaySettings(openings=str(path), opening_order="likely")).draw(0.5).moves


def test_the_likely_order_needs_a_book_with_moves(tmp_path):
    for name in ("x.sfen", "x.db"):
        path = write_book(tmp_path / name, [f"sfen {START_SFEN}"])
        with pytest.raises(KifumillError, match='"random"'):
            book_of(SelfPlaySettings(openings=str(path), opening_order="likely"))
    with pytest.raises(KifumillError, match="needs start positions"):
        book_of(SelfPlaySettings(opening_order="likely"))
