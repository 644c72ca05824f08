"""How KIF and KI2 spell pieces, numbers and start positions."""

from kifumill_core.shogi.notation import START_SFEN

PIECE_NAMES = "・歩香桂銀角飛金玉と杏圭全馬龍"
"""By piece kind, as a diagram shows them."""
LONG_NAMES = {"杏": "成香", "圭": "成桂", "全": "成銀"}
NUMERALS = ("", *"一二三四五六七八九十", *(f"十{unit}" for unit in "一二三四五六七八"))


def _handicap(back_rank: str, second_rank: str) -> str:
    return f"{back_rank}/{second_rank}/ppppppppp/9/9/9/PPPPPPPPP/1B5R1/LNSGKGSNL w - 1"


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
