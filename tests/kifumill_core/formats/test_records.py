"""CSA, KIF and KI2 as their writers differ, and as people edit them."""

import itertools

import pytest
from cshogi import KIF

from kifumill_core.formats.text.csa.reader import read_csa
from kifumill_core.formats.text.kif.notation import STARTS
from kifumill_core.formats.text.kif.reader import read_kif
from kifumill_core.formats.text.kif.writer import write_kifu
from kifumill_core.formats.text.kifu import Fault, replay
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.notation import START_SFEN, move_to_usi
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.errors import KifumillError

EXCHANGE = "7g7f 3c3d 8h2b+ 3a2b B*4e"
CSA_MOVES = "+7776FU\n-3334FU\n+8822UM\n-3122GI\n+0045KA\n"
KIF_MOVES = "1 ７六歩(77)\n2 ３四歩(33)\n3 ２二角成(88)\n4 同　銀(31)\n5 ４五角打\n"
KI2_MOVES = "▲７六歩    △３四歩    ▲２二角成\n△同　銀    ▲４五角\n"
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
    """Each game's start, moves and claim, or the fault that its reading or its replay finds."""
    found = []
    for each in reader(text.split("\n")):
        fault = each if isinstance(each, Fault) else replay(each)[1]
        found.append(fault or (each.start_sfen, " ".join(map(move_to_usi, each.moves)), each.claim))
    return found


@pytest.mark.parametrize(
    "text",
    [
        f"V2.2\nN+O'Neil, P1\n$EVENT:a,b\nPI\n+\n{CSA_MOVES}%TORYO\n$END_TIME:2020/01/01",
        f"T0\nPI\nT0\n+\nT1\n{CSA_MOVES}T2\nT3.5\n\n%TORYO\nT4\n/\n",
        "PI,+,+7776FU,T1,'a, b\n-3334FU T2\n\u3000+8822UM\u3000\n-3122GI,+0045KA,%TORYO,T0",
        f"'no position\n{CSA_MOVES}%TORYO\n#RESIGN",
        f"V2\nTo_Move:+\nI+1500,10,x2\nI-1400, 20\nBEGIN Position\nPI\n+\n{CSA_MOVES}%TORYO",
        f"PI\n+\n{CSA_MOVES}%TORYO\n%CHUDAN\n#CHUDAN",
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
        "5 ４五角打\n投了 ( 0:03/00:00:09)",
        "1 ７ 六 歩 (77)\n2 ３四歩　( 33 )\n3 ２二角　成　(88)\n4 同　　銀　(31)\n"
        "5 ４五角 打\n6 投了",
        KIF_MOVES.replace("角打", "角打(00)") + "6 投了\n7 中断\nまで6手で中断",
        KIF_MOVES.replace("角打", "角   ( 0:01/00:00:03)") + "6 投了",
        f"{KI2_MOVES}△投了\n\n変化：5手\n▲６五角\nまで5手で中断",
        "☗76歩☖34歩\n*comment ▲１六歩\n&mark\n ▼2二角成▽22同銀 ▲45角打 まで5手で投了",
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
        (read_kif, f"先手：a\n{KIF_MOVES}"),
        (read_kif, f"手数----指手--\n{KIF_MOVES}終了日時：2020/01/01\n"),
        (read_kif, f"先手：a\n後手：b\n{KI2_MOVES}"),
        (read_kif, f"手合割：平手\n{KI2_MOVES}変化：5手\n▲６五角\n"),
        (read_kif, f"棋戦：a\n{KI2_MOVES}まで5手\n"),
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


@pytest.mark.parametrize(
    "header",
    ["備考：休憩", "2日目開始：9:00", "持将棋：27", "後手：b", "手合割：香落ち", "手数----指手--"],
)
@pytest.mark.parametrize("after", range(1, 7))
def test_a_header_among_the_moves_starts_no_game(header, after):
    lines = f"{KIF_MOVES}6 投了\nまで5手で先手の勝ち\n変化：1手\n1 ２六歩(27)".split("\n")
    lines[after:after] = [header]
    text = "\n".join([*lines, "備考：a", "2 ８四歩(83)"])
    assert read(read_kif, text) == [(START_SFEN, EXCHANGE, "resign")]


def test_a_header_among_ki2_moves_starts_no_game():
    text = KI2_MOVES.replace("\n", "\n備考：休憩\n") + "まで5手で先手の勝ち"
    assert read(read_kif, text) == [(START_SFEN, EXCHANGE, "black")]


@pytest.mark.parametrize(
    ("name", "white", "hands"),
    [
        ("左七枚落ち", "2sgkg3/9/ppppppppp", "-"),
        ("右七枚落ち", "3gkgs2/9/ppppppppp", "-"),
        ("２枚落ち", "lnsgkgsnl/9/ppppppppp", "-"),
        ("飛落", "lnsgkgsnl/7b1/ppppppppp", "-"),
        ("トンボ＋桂香", "ln2k2nl/1r5b1/ppppppppp", "-"),
        ("歩三兵", "4k4/9/9", "3p"),
        ("四枚得", "1nsgkgsn1/9/ppppppppp", "RB2L"),
    ],
)
def test_rarer_handicaps(name, white, hands):
    sfen = f"{white}/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w {hands} 1"
    assert read(read_kif, f"手合割：{name}") == [(sfen, "", "none")]


def test_the_first_ki2_mark_says_who_moves_if_the_diagram_does_not():
    text = DIAGRAM.format(EMPTY_ROW * 7).replace("後手番", "△５二玉")
    assert read(read_kif, text) == [("4k3+l/9/9/9/9/9/9/9/+B3K4 w G2r18p 1", "5a5b", "none")]


@pytest.mark.parametrize(
    ("board", "move", "usi"),
    [
        ("k8/9/9/9/9/9/9/9/3GGG2K b -", "５八金直", "5i5h"),
        ("k8/9/9/9/9/9/9/9/3GGG2K b -", "５八金左", "6i5h"),
        ("3ggg2k/9/9/9/9/9/9/9/K8 w -", "５二金左", "4a5b"),
        ("k8/9/9/9/9/9/4G4/3G5/5G2K b -", "５八金引", "5g5h"),
        ("k8/9/9/9/9/9/4G4/3G5/5G2K b -", "５八金寄", "6h5h"),
        ("k8/9/9/9/9/9/3S1S3/9/3S1S2K b -", "５八銀右上", "4i5h"),
        ("k8/9/9/9/9/9/9/9/K3+R+R3 b -", "５八龍左", "5i5h"),
        ("k8/9/9/9/9/9/9/9/K3+R+R3 b -", "５八竜右", "4i5h"),
        ("k8/9/9/9/9/9/9/9/3G4K b G", "５八金", "6i5h"),
        ("k8/9/9/9/9/9/9/9/3G4K b G", "５八金打", "G*5h"),
        ("k8/9/9/9/9/9/9/9/r2GKG3 b -", "５八金", "4i5h"),  # the other is pinned
        ("k8/9/9/4S4/9/9/9/9/8K b -", "５三銀生", "5d5c"),
    ],
)
def test_ki2_finds_the_piece_that_is_meant(board, move, usi):
    mark = "▲" if " b " in board else "△"
    start = write_kifu(unsearched_game("0", f"{board} 1", []), parse_sfen(board)).decode()
    assert read(read_kif, start + mark + move) == [(f"{board} 1", usi, "none")]


def test_a_record_over_the_limit_is_refused_before_the_rest_is_read():
    with pytest.raises(KifumillError, match="line 200001 is over the limit"):
        list(read_csa(itertools.repeat("'a comment")))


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
        (read_kif, "1 ７六歩(77)\n2 ３四歩(3", 2, "not KIF"),
        (read_kif, "▲７六歩\n△３四 ▲２六歩", 2, "not KIF"),
        (read_kif, "▲７六歩\n▲２六歩 △３四歩", 2, "out of turn"),
        (read_kif, "▲７六歩 △３四歩\n▲５八金", 2, "move 3, 5八金, fits 2 pieces"),
        (read_kif, "▲７六歩 △３四歩\n▲５八金引", 2, "no piece"),
        (read_kif, "▲７八金左", 1, "no piece"),
        (read_kif, "1 ５八金成(49)", 1, "cannot promote"),
        (read_csa, "PI\n+\n+7776FU,'v=1.5,9,7776FU,9", 3, "not AobaZero's"),
        (read_csa, "PI\n+\n+7776FU,'9,7776FU,9,2726", 3, "not AobaZero's"),
        (read_csa, "PI\n+\n+7776FU,'9,7776KY,9", 3, "fits no piece"),
        (read_kif, "先手の持駒：玉", 1, "no hand"),
        (read_kif, DIAGRAM.format(EMPTY_ROW), 9, "3 rows"),
    ],
)
def test_what_is_ambiguous_is_named_by_line(reader, text, line, cause):
    (fault,) = read(reader, text)
    assert (fault.place, cause in fault.cause) == (f"line {line}", True)
