from pathlib import Path

import cshogi
import pytest

from kifumill_core.formats.books.likely_lines import LikelyLines
from kifumill_core.system.errors import KifumillError
from tests.kifumill.data.book.examples import START, after, grow, key, read, write
from tests.kifumill.data.relabel.examples import MATED, SFENS

pytestmark = pytest.mark.usefixtures("stand_in")
NO_POSITION = "9/9/9/9/9/9/9/9/9 b - 0"


def test_nothing_of_a_given_book_is_lost():
    given = write(
        {
            START: ["#平手", "2g2f 8c8d 5 30 7", "7g7f 3c3d 40 20 0 //main", "1a1b none 999 1 2"],
            after("7g7f"): ["3c3d 2g2f -10 none 123456789012"],
            SFENS[50]: ["resign none -99999 0"],
            SFENS[51]: [],
            NO_POSITION: ["none none 0 0 1"],
        }
    )
    before = given.read_bytes()
    grow(0, given=given)
    assert read() == {
        START: [
            ["7g7f", "3c3d", 10, 20, 0],
            ["2g2f", "8c8d", 5, 30, 7],
            ["1a1b", "none", 999, 1, 2],
        ],
        after("7g7f"): [["3c3d", "2g2f", -10, "none", 123456789012]],
        SFENS[50]: [["none", "none", -99999, 0]],
        SFENS[51]: [],
        NO_POSITION: [["none", "none", 0, 0, 1]],
    }
    assert f"{START}\n#平手\n7g7f 3c3d 10 20 0\n#main\n" in Path("book.db").read_text()

    def kept(book, sfens):
        return {sfen: sorted(move[:2] + move[4:] for move in book[sfen]) for sfen in sfens}

    old, summary = read(), grow(25, given=given)
    assert summary.positions == 30 and kept(read(), old) == kept(old, old)
    assert given.read_bytes() == before


def test_a_written_book_comes_back_the_same():
    grow(60, "first.db")
    grow(0, given=Path("first.db"))
    assert Path("book.db").read_bytes() == Path("first.db").read_bytes()


def test_a_position_that_comes_twice_is_one(caplog):
    later = f"{key(START)} 5"
    given = {later: ["7g7f none 1 2 3", "#a"], after("1g1f"): ["3c3d"], START: ["2g2f", "#b"]}
    given[START] += ["7g7f 3c3d 9 9 4", "#c"]
    grow(0, given=write(given))
    assert read()[START] == [["7g7f", "3c3d", 1, 2, 7], ["2g2f", "none", "none", "none"]]
    assert "7\n#a\n#c\n2g2f none none none\n#b\n" in Path("book.db").read_text()
    assert "repeat a position, and are merged: 1" in caplog.text


def line_of(moves, start=START):
    """A book of one line, whose every move has the score 77."""
    played = moves.split()
    return {
        after(" ".join(played[:ply]), start): [f"{move} none 77 1 1"]
        for ply, move in enumerate(played)
    }


def test_a_repetition_is_a_draw_and_a_perpetual_check_a_loss():
    grow(0, "draw.db", given=write(line_of("2h3h 8b7b 3h2h 7b8b")))
    assert [moves[0][2] for moves in read("draw.db").values()] == [0] * 4
    start = "4k4/9/9/9/9/9/9/5R3/K8 b - 1"
    grow(0, given=write(line_of("4h5h 5a4a 5h4h 4a5a", start)))
    for sfen, [move] in read().items():
        assert move[2] == (32000 if cshogi.Board(sfen).is_check() else -32000)


def test_a_move_leads_to_a_given_position_with_the_colours_swapped():
    swapped = "lnsgkgsnl/1r5b1/pppppp1pp/6p2/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL b - 2"
    given = write({START: ["7g7f none 0 1 1"], swapped: ["2g2f none -35 1 1"]})
    grow(0, given=given)
    assert read()[START][0][2] == 35
    grow(1, given=given)
    assert set(read()) == {START, swapped, after("2g2f", swapped)}


def test_moves_without_scores_get_them():
    grow(2, given=write({START: ["7g7f none none none 3", "2g2f none -99999 0 4"]}))
    book = read()
    for move, _, score, *_ in book[START]:
        assert score == -book[after(move)][0][2]


def test_a_book_without_the_start_position_grows_from_its_own_first():
    mate_in_1 = "4k4/9/4P4/9/9/9/9/9/4K4 b G2r2b3g4s4n4l17p 1"
    summary = grow(3, given=write({mate_in_1: ["G*5b none 50 1 1"]}))
    assert key(after("G*5b", mate_in_1)) == key(MATED)
    assert read() == {mate_in_1: [["G*5b", "none", 30000, 17, 1]]}
    assert (summary.searched, summary.main_line) == (0, ["G*5b"])


def test_growth_and_likely_lines_begin_at_the_same_positions():
    circling, later = after("7g7f 3c3d"), after("2g2f 8c8d 2f2e 8d8e")
    swapped = "lnsgkgsnl/1r5b1/p1pppppp1/8p/1p5P1/9/PPPPPPP1P/1B5R1/LNSGKGSNL b - 6"
    book = line_of("2h3h 8b7b 3h2h 7b8b", circling) | {later: ["9g9f none 0 1 1"]}
    book[circling].append("1g1f none 0 1 1")
    book[swapped] = ["7g7f none 0 1 1"]  # after 9g9f
    given = write(book)
    assert {line.sfen for line in LikelyLines(given).sample(9, 0, 320)} == {circling, later}
    grow(2, given=given)
    assert set(read()) - set(book) == {after("1g1f", circling), after("7g7f", swapped)}


def test_a_book_that_does_not_count_moves_stays_so():
    grow(5, given=write({f"{key(START)} 0": []}))
    assert [sfen.split()[-1] for sfen in read()] == ["0"] * 5


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.db", f"sfen {START}\n7g7f none 1.5", r"a.db, line 2: '1.5' is not a whole number"),
        ("a.db", "", "holds no position"),
        ("a.sfen", START, "is no .db book"),
    ],
)
def test_a_book_that_cannot_be_kept_whole_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(KifumillError, match=message):
        grow(1, given=Path(name))
    assert [path.name for path in Path().iterdir()] == [name]
