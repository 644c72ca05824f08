import json

import pytest

from kifumill_core.formats.text.jkf import read_jkf
from kifumill_core.formats.text.kifu import Fault, replay
from kifumill_core.shogi.notation import START_SFEN, move_to_usi

EXCHANGE = "7g7f 3c3d 8h2b+ 3a2b B*4e"


def move(piece, target=0, origin=None, **more):
    places = {"to": target or None, "from": origin}
    squares = {key: {"x": at // 10, "y": at % 10} for key, at in places.items() if at is not None}
    return {"move": {"piece": piece, **squares, **more}}


def record(*moves, **more):
    return {"header": {}, "moves": [{}, *moves], **more}


def read(text):
    found = []
    for each in read_jkf((text if isinstance(text, str) else json.dumps(text)).split("\n")):
        fault = each if isinstance(each, Fault) else replay(each)[1]
        found.append(fault or (each.start_sfen, " ".join(map(move_to_usi, each.moves)), each.claim))
    return found


OPENING = [move("FU", 76, 77, color=0), move("FU", 34, 33, color=1)]
GAME = record(
    *OPENING,
    move("KA", 22, 88, promote=True) | {"forks": [[move("FU", 26, 27)]]},
    move("GI", origin=31, same=True),
    move("KA", 45),
    {"special": "TORYO"},
    {"special": "CHUDAN"},
)


@pytest.mark.parametrize(
    "game",
    [
        GAME,
        record(
            *OPENING,
            move("UM", 22, 88),
            move("GI", 22, 31),
            move("KA", 45, 0),
            {"special": "TORYO"},
        ),
        record(
            *(move("FU", 76), move("FU", 34), move("KA", 22, promote=True)),
            *(move("GI", same=True), move("KA", 45), {"special": "TORYO"}),
        ),
    ],
    ids=["normalised", "made from CSA", "made from KI2"],
)
def test_spellings_read_alike(game):
    assert read(game) == [(START_SFEN, EXCHANGE, "resign")]


def test_a_move_without_an_origin_is_a_drop_even_where_a_piece_could_go():
    board = [[{} for _ in range(9)] for _ in range(9)]
    board[4][0], board[0][8] = {"color": 1, "kind": "OU"}, {"color": 0, "kind": "OU"}
    board[3][0] = {"color": 1, "kind": "KI"}
    data = {"color": 1, "board": board, "hands": [{"FU": 2, "OU": 0}, {"KI": 1}]}
    game = record(move("KI", 42), initial={"preset": "OTHER", "data": data})
    assert read(game) == [("4kg3/9/9/9/9/9/9/9/8K w 2Pg 1", "G*4b", "none")]


def test_a_preset_and_relative_letters():
    game = record(move("KI", 52, relative="L"), initial={"preset": "7_L"})
    sfen = "2sgkg3/9/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"
    assert read(game) == [(sfen, "4a5b", "none")]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(GAME) * 3,
        f"{json.dumps(GAME)}\n\n" * 3,
        f"{json.dumps(GAME, indent=0)}\n" * 3,
        json.dumps([GAME] * 3, indent=0),
    ],
    ids=["joined", "a line each", "indented", "array"],
)
def test_every_game_of_a_file_is_read(text):
    assert read(text) == [(START_SFEN, EXCHANGE, "resign")] * 3


def test_a_file_of_many_games_is_read_a_game_at_a_time():
    lines = iter([json.dumps(GAME)] * 5)
    next(read_jkf(lines))
    assert len(list(lines)) == 3


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"moves": [{}, {]}', "not JSON"),
        ('{"moves": ' + "[" * 100_000 + "}", "too deep"),
        ({"\ud800": 1, "moves": []}, "not JKF"),
        ({"header": {}}, "missing required field `moves`"),
        (record(move("FU", 76, 107)), "$.moves[1].move.from.x"),
        (record(move("XX", 76, 77)), "no piece"),
        (record(move("FU", origin=77)), "no square"),
        (record(move("FU", 34, 33, color=1)), "move 1, FU to 34, is out of turn"),
        (record({"special": "RAIN"}), "no ending"),
        (record(initial={"preset": "11"}), "no known start"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_game_is_named_by_line_and_costs_no_other(bad, cause):
    good = json.dumps(GAME)
    first, fault, last = read(f"{good}\n{bad if isinstance(bad, str) else json.dumps(bad)}\n{good}")
    assert first == last == (START_SFEN, EXCHANGE, "resign")
    assert (fault.place, cause in fault.cause) == ("line 2", True)
