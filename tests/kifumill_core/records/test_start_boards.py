"""The compiled reader of SFENs, against the one that reads one at a time."""

import random
from pathlib import Path

import pytest

from kifumill_core.records import start_boards
from kifumill_core.records.start_boards import have_handicap, read_boards
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.packing import read_board
from kifumill_core.system.errors import KifumillError
from tests.kifumill.data.examples import MATE_IN_ONE, SIX_PIECE_HANDICAP

ROOTS = (Path(__file__).parents[2] / "data" / "positions.sfen").read_text().splitlines()
SFENS = [" ".join([*line.split()[:3], str(1 + 37 * n)]) for n, line in enumerate(ROOTS[::20])]


def outcome(read, sfen):
    try:
        boards, number = read(sfen)
    except KifumillError as error:
        return str(error)
    return boards.tobytes(), int(number)


def in_bulk(sfen):
    boards, numbers = read_boards([START_SFEN, sfen, MATE_IN_ONE])
    return boards[1:2], numbers[1]


def test_what_kifumill_writes_is_read_by_the_kernel_alone(monkeypatch):
    monkeypatch.delattr(start_boards, "read_board")
    sfens = [*SFENS, SIX_PIECE_HANDICAP, MATE_IN_ONE]
    boards, numbers = read_boards(sfens)
    assert boards.tobytes() == b"".join(read_board(sfen)[0].tobytes() for sfen in sfens)
    assert numbers.tolist() == [int(sfen.split()[3]) for sfen in sfens]


def test_a_changed_sfen_is_read_or_refused_as_it_is_alone():
    rng, refused = random.Random(0), 0
    for _ in range(4000):
        text = list(rng.choice(SFENS))
        one, other = rng.sample(range(len(text)), 2)
        if rng.random() < 0.5:
            text[one], text[other] = text[other], text[one]
        else:
            text[one : one + rng.randrange(2)] = rng.choice(["", *"PLNGKplnrk+/ -019bw\0\né"])
        wanted = outcome(read_board, sfen := "".join(text))
        assert outcome(in_bulk, sfen) == wanted, sfen
        refused += isinstance(wanted, str)
    assert 2000 < refused < 3800


@pytest.mark.parametrize("end", ["", " b", " b -", " b - ", " b - 0", " b  1", " b - 1234567890"])
def test_so_is_one_that_ends_badly(end):
    sfen = START_SFEN.split()[0] + end
    assert outcome(in_bulk, sfen) == outcome(read_board, sfen)


def test_a_handicap_is_a_piece_that_is_nowhere():
    boards, _ = read_boards([START_SFEN, MATE_IN_ONE, MATE_IN_ONE.replace("17p", "16p")])
    assert have_handicap(boards).tolist() == [False, False, True]
