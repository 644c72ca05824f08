import cshogi
import numpy as np
import pytest

from kifumill_core.formats.books.openings import load_openings, parse_position
from kifumill_core.records.game import Opening
from kifumill_core.shogi.notation import START_SFEN, move_from_usi
from kifumill_core.system.errors import KifumillError
from tests.cases import CASES
from tests.kifumill.data.examples import (
    MATE_IN_ONE,
    PUBLIC_DATA,
    SIX_PIECE_HANDICAP,
    needs_public_data,
)

BARE = START_SFEN.removesuffix(" 1")
TWO_MOVES = Opening(START_SFEN, (move_from_usi("7g7f"), move_from_usi("3c3d")))


@pytest.mark.parametrize(
    "line",
    [
        "position startpos moves 7g7f 3c3d",
        "startpos 7g7f\t3c3d  # the usual",
        "position\u3000startpos\u3000moves\u3000７g７f 3c3d ",
        f"position sfen {START_SFEN} moves 7g7f 3c3d",
        f"SFEN {BARE} moves 7g7f 3c3d // no move number",
        f'"{BARE} 7g7f 3c3d"',
    ],
)
def test_every_spelling_of_a_position_is_the_same_opening(line):
    assert parse_position(line) == TWO_MOVES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.txt", "# a comment\n\nstartpos moves 7g7f 3c3d\n"),
        ("X.CSA", "PI\n+\n+7776FU\n-3334FU\n%CHUDAN\n"),
        ("X.KIF", "手合割：平手\n1 ７六歩(77)\n2 ３四歩(33)\n"),
    ],
)
def test_each_text_format_loads_alone_and_from_a_folder(tmp_path, name, text):
    (tmp_path / name).write_text(text, "cp932", newline="\r\n")
    assert load_openings(tmp_path / name) == [TWO_MOVES]
    if name != "x.txt":
        assert load_openings(tmp_path) == [TWO_MOVES]


def test_hcp_loads_and_names_a_bad_record(tmp_path, caplog):
    path, packed = tmp_path / "x.hcp", np.zeros(3, cshogi.HuffmanCodedPos)
    cshogi.Board().to_hcp(packed[0:])
    cshogi.Board(SIX_PIECE_HANDICAP).to_hcp(packed[1:])
    packed[:2].tofile(path)
    assert load_openings(path) == [Opening(START_SFEN), Opening(SIX_PIECE_HANDICAP)]
    packed.tofile(path)
    assert len(load_openings(path)) == 2 and "x.hcp, record 3" in caplog.text
    for data, cause in ((packed[2:].tobytes(), "all zero"), (packed.tobytes()[:40], "cut short")):
        path.write_bytes(data)
        with pytest.raises(KifumillError, match=cause):
            load_openings(path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("startpos moves 7g7f 7f7e", "move 2, 7f7e, is illegal"),
        ("startpos moves 76歩", "not a USI move"),
        ("7g7f 3c3d", "is no position"),
        ("sfen 9/9/9 b - 1", "3 ranks"),
    ],
)
def test_a_bad_opening_is_named_by_file_and_line(tmp_path, line, cause):
    (tmp_path / "x.sfen").write_text(f"startpos\n\n{line}\n", "utf-8")
    with pytest.raises(KifumillError, match=f"x.sfen, line 3: .*{cause}"):
        load_openings(tmp_path / "x.sfen")


def test_a_placeholder_costs_a_book_only_that_entry(caplog):
    assert len(load_openings(CASES / "placeholder_entry.db")) == 2
    assert "placeholder_entry.db, line 2: " in caplog.text
    assert "left out 1 of its 3 entries" in caplog.text


def test_a_bad_game_record_costs_a_book_only_that_entry(tmp_path, caplog):
    good = "PI\n+\n+7776FU\n-3334FU\n"
    games = [good, "PI\n+\n+7775FU\n", good, "PI\n+\n+77\n", good]
    (tmp_path / "x.csa").write_text("/\n".join(games))
    assert load_openings(tmp_path / "x.csa") == [TWO_MOVES] * 3
    for said in ("line 8: move 1", "line 17: '+77'", "left out 2 of its 5 entries"):
        assert said in caplog.text


def test_move_number_0_is_move_1():
    line = (CASES / "move_number_0.sfen").read_text().strip()
    assert load_openings(CASES / "move_number_0.sfen") == [Opening(f"{line[:-1]}1")]
    assert parse_position(f"sfen {BARE} 0 moves 7g7f 3c3d") == TWO_MOVES


def test_finished_games_are_no_openings(tmp_path, caplog):
    path = tmp_path / "x.sfen"
    path.write_text(f"{MATE_IN_ONE} moves G*5b\nstartpos")
    assert load_openings(path) == [Opening(START_SFEN)]
    assert "left out 1" in caplog.text
    for text, cause in ((f"{MATE_IN_ONE} moves G*5b", "already over"), ("# only", "no position")):
        path.write_text(text)
        with pytest.raises(KifumillError, match=cause):
            load_openings(path)


@pytest.mark.slow
@needs_public_data
@pytest.mark.parametrize("name", ["even.sfen", "two-piece-handicap.sfen"])
def test_real_openings_load_as_cshogi_reads_them(name):
    path, board = PUBLIC_DATA / "openings" / name, cshogi.Board()
    lines = path.read_text().splitlines()
    assert len(lines) == 800
    for opening, line in zip(load_openings(path), lines, strict=True):
        board.set_position(line)
        assert list(opening.moves) == [cshogi.move16(move) for move in board.history]
