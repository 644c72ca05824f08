"""CSA and KIF as their writers differ, and as people edit them."""

import pytest
from cshogi import KIF

from kifumill_core.formats.csa.reader import read_csa
from kifumill_core.formats.kif.notation import STARTS
from kifumill_core.formats.kif.reader import read_kif
from kifumill_core.formats.kifu import Fault
from kifumill_core.shogi.notation import START_SFEN, move_to_usi

EXCHANGE = "7g7f 3c3d 8h2b+ 3a2b B*4e"
CSA_MOVES = "+7776FU\n-3334FU\n+8822UM\n-3122GI\n+0045KA\n"
KIF_MOVES = "1 ７六歩(77)\n2 ３四歩(33)\n3 ２二角成(88)\n4 同　銀(31)\n5 ４五角打\n"
DIAGRAM = """後手の持駒：飛二　歩十八
  ９ ８ ７ ６ ５ ４ ３ ２ １
+---------------------------+
| ・ ・ ・ ・v玉 ・ ・ ・v杏|一
{}| 馬 ・ ・ ・ 王 ・ ・ ・ ・|九
+---------------------------+
先手の持駒：金
後手番
"""
EMPTY_ROW = "|" + " ・" * 9 + "|\n"


def read(reader, text):
    return [
        each
        if isinstance(each, Fault)
        else (each.start_sfen, " ".join(map(move_to_usi, each.moves)), each.claim)
        for each in reader(text.split("\n"))
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"V2.2\nN+O'Neil, P1\n$EVENT:a,b\nPI\n+\n{CSA_MOVES}%TORYO\n$END_TIME:2020/01/01",
        f"T0\nPI\nT0\n+\nT1\n{CSA_MOVES}T2\nT3.5\n\n%TORYO\nT4\n/\n",
        "PI,+,+7776FU,T1,'a, b\n-3334FU T2\n\u3000+8822UM\u3000\n-3122GI,+0045KA,%TORYO,T0",
        f"'no position\n{CSA_MOVES}%TORYO\n#RESIGN",
    ],
)
def test_csa_spellings_read_alike(text):
    assert read(read_csa, text) == [(START_SFEN, EXCHANGE, "resign")]


@pytest.mark.parametrize(
    "text",
    [
        f"#KIF version=2.0\n先手：1 ７六歩(77)\n手数----指手---------消費時間--\n{KIF_MOVES}6 投了",
        f"手合割：平手\u3000\u3000\n{KIF_MOVES}*時間：3\n&しおり\n6 投了 ( 0:03/00:00:09)\n"
        "まで5手で先手の勝ち\n\n変化：5手\n5 ６五角打\n6 中断\n",
        "1 ▲76歩(77) (0:01/0:00:01)+\n2△３四歩(33)\n3\u3000２二角成（８８）\n4 同銀(31)\n"
        "5 ４五角打\n投了",
    ],
)
def test_kif_spellings_read_alike(text):
    assert read(read_kif, text) == [(START_SFEN, EXCHANGE, "resign")]


@pytest.mark.parametrize(
    ("reader", "game"),
    [
        (read_csa, f"PI\n+\n{CSA_MOVES}/\n"),
        (read_csa, f"V2\nN+a\nPI\n+\n{CSA_MOVES}"),
        (read_csa, f"PI\n+\n{CSA_MOVES}"),
        (read_kif, f"手合割：平手\n{KIF_MOVES}変化：5手\n5 ６五角打\n"),
    ],
)
def test_joined_files_give_every_game(reader, game):
    assert read(reader, game * 3) == [(START_SFEN, EXCHANGE, "none")] * 3


@pytest.mark.parametrize(
    ("reader", "text", "sfen"),
    [
        (read_csa, "PI82HI22KA\n-", STARTS["二枚落ち"]),
        (read_csa, "P-51OU\nP+59OU00KI\nP-00AL\n+", "4k4/9/9/9/9/9/9/9/4K4 b G2r2b3g4s4n4l18p 1"),
        (read_kif, "手合割：二枚落", STARTS["二枚落ち"]),
        (read_kif, DIAGRAM.format(EMPTY_ROW * 7), "4k3+l/9/9/9/9/9/9/9/+B3K4 w G2r18p 1"),
    ],
)
def test_other_starts(reader, text, sfen):
    assert read(reader, text) == [(sfen, "", "none")]


def test_handicaps_are_those_of_cshogi():
    assert {name: sfen for name, sfen in KIF.Parser.HANDYCAP_SFENS.items() if sfen} == STARTS


@pytest.mark.parametrize(
    ("reader", "text", "line", "cause"),
    [
        (read_csa, "PI\n+\n+7776FU\n-33", 4, "not CSA"),
        (read_csa, "PI\n+\n+7776FU\n+2726FU", 4, "out of turn"),
        (read_csa, "PI\n+\n+7776KY", 3, "no such piece"),
        (read_csa, "PI\n+\n+0055OU", 3, "no such piece"),
        (read_csa, "PI\n+\n%TORYO\n+7776FU", 4, "follows the end"),
        (read_csa, "PI82KA\n-", 1, "does not fit"),
        (read_csa, "PI", 1, "who moves"),
        (read_csa, "P1" + " * " * 9 + "\n+", 2, "P1 to P9"),
        (read_kif, "手合割：その他\n1 ７六歩(77)", 2, "no known start"),
        (read_kif, "1 ７六歩(77)\n3 ３四歩(33)", 2, "follows move 1"),
        (read_kif, "1 ７六歩(77)\n2 ３四", 2, "not KIF"),
        (read_kif, "1 ７六香(77)", 1, "no such piece"),
        (read_kif, "1 同　歩(77)", 1, "no move before"),
        (read_kif, "▲７六歩 △３四歩", 1, "not KIF"),
        (read_kif, "先手の持駒：玉", 1, "no hand"),
        (read_kif, DIAGRAM.format(EMPTY_ROW), 9, "3 rows"),
    ],
)
def test_what_is_ambiguous_is_named_by_line(reader, text, line, cause):
    (fault,) = read(reader, text)
    assert (fault.place, cause in fault.cause) == (f"line {line}", True)
