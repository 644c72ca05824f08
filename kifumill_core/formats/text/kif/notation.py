"""How KIF and KI2 spell pieces, numbers and start positions."""

import re

from kifumill_core.formats.text.kifu import quote
from kifumill_core.formats.text.pieces import count_absent
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import Setup, parse_sfen
from kifumill_core.system.errors import KifumillError

PIECE_NAMES = "・歩香桂銀角飛金玉と杏圭全馬龍"
"""By piece kind, as a diagram shows them."""
LONG_NAMES = {"杏": "成香", "圭": "成桂", "全": "成銀"}
NUMERALS = ("", *"一二三四五六七八九十", *(f"十{unit}" for unit in "一二三四五六七八"))
KINDS = {name: kind for kind, name in enumerate(PIECE_NAMES) if kind}
KINDS |= {long: KINDS[short] for short, long in LONG_NAMES.items()}
KINDS |= {"王": KINDS["玉"], "竜": KINDS["龍"]}
"""By every name that a piece has."""
PIECE = "|".join(KINDS)
"""A pattern for any of those names."""
SIDES = {"先": 0, "下": 0, "後": 1, "上": 1}
"""By the first character of 先手, 後手 and their names in a handicap game."""


def numeral(text: str) -> int:
    """The value of digits or of a kanji number up to 18. Anything else gives 0."""
    if text.isdecimal():
        return int(text[:3])
    return NUMERALS.index(text) if text in NUMERALS else 0


def _handicap(back_rank: str, second_rank: str, pawns: str = "ppppppppp", hands: str = "-") -> str:
    return f"{back_rank}/{second_rank}/{pawns}/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w {hands} 1"


STARTS = {
    "平手": START_SFEN,
    "香落ち": _handicap("lnsgkgsn1", "1r5b1"),
    "右香落ち": _handicap("1nsgkgsnl", "1r5b1"),
    "角落ち": _handicap("lnsgkgsnl", "1r7"),
    "飛車落ち": _handicap("lnsgkgsnl", "7b1"),
    "飛香落ち": _handicap("lnsgkgsn1", "7b1"),
    "二枚落ち": _handicap("lnsgkgsnl", "9"),
    "三枚落ち": _handicap("lnsgkgsn1", "9"),
    "四枚落ち": _handicap("1nsgkgsn1", "9"),
    "五枚落ち": _handicap("2sgkgsn1", "9"),
    "左五枚落ち": _handicap("1nsgkgs2", "9"),
    "六枚落ち": _handicap("2sgkgs2", "9"),
    "八枚落ち": _handicap("3gkg3", "9"),
    "十枚落ち": _handicap("4k4", "9"),
}
"""The names that we write. Any other start gets a diagram, as fewer programs know its name."""

_OTHER_STARTS = {
    "左七枚落ち": _handicap("2sgkg3", "9"),
    "右七枚落ち": _handicap("3gkgs2", "9"),
    # The rest are 81Dojo's and lishogi's.
    "両香落ち": _handicap("1nsgkgsn1", "1r5b1"),
    "九枚落ち": _handicap("4kg3", "9"),
    "太閤落ち": _handicap("lnsgkgsnl", "1r5b1", "p1ppppppp"),
    "トンボ": _handicap("4k4", "1r5b1"),
    "トンボ+香": _handicap("l3k3l", "1r5b1"),
    "トンボ+桂香": _handicap("ln2k2nl", "1r5b1"),
    "歩三兵": _handicap("4k4", "9", "9", "3p"),
    "裸玉": _handicap("4k4", "9", "9"),
}
_SYNONYMS = {
    "": "平手",
    "定先": "平手",
    "左香落ち": "香落ち",
    "飛落ち": "飛車落ち",
    "一丁半": "飛香落ち",
    "右五枚落ち": "五枚落ち",
    "七枚落ち": "右七枚落ち",
    "太閤将棋": "太閤落ち",
}


def named_start(name: str) -> Setup:
    """The position that a `plain` 手合割 names. Raises KifumillError for an unknown one."""
    usual = re.sub(r"\d+", lambda digits: NUMERALS[min(numeral(digits[0]), 18)], name[:40])
    usual = usual.partition("(")[0].strip().replace("兩", "両")
    gained = usual.endswith("得")  # 角得 is 角落ち with the bishop in the other hand
    usual = re.sub("[落得]$", "落ち", usual)
    sfen = (STARTS | _OTHER_STARTS).get(_SYNONYMS.get(usual, usual))
    if sfen is None:
        raise KifumillError(f"手合割 {quote(name)} is no known start: add a board diagram")
    start = parse_sfen(sfen)
    if gained:
        start.hands[0] = count_absent(start)
    return start
