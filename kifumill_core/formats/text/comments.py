"""What programs write in a move's comments: evaluations, and word of how the game ended.

GUIs keep a comment's text when they convert a record, so any of these may stand in any format.
All scores are from Black's side.
"""

import re

from kifumill_core.formats.scores import CERTAIN
from kifumill_core.formats.text.kifu import Kifu, plain
from kifumill_core.system.text import MISFIT

_NUMBER = r"[+-]?\d{1,12}(?:\.\d{1,12})?"
_LABELLED = rf"評価値 ?(?P<score>[+-]?詰|{_NUMBER})"
_MATE = r"詰み=(?P<score>[先下後上])手勝ち"
_BY_THE_PLAYER = (
    rf"\*\s*(?P<score>{_NUMBER})(?![\w.])",  # floodgate and CSA 3
    rf"\*評価値=(?P<score>{_NUMBER})",  # ShogiHome
    rf"\*{_MATE}",
    rf"\*対局.*?{_LABELLED}",  # ShogiGUI
)
_BY_ANALYSIS = (
    rf"#評価値=(?P<score>{_NUMBER})",  # ShogiHome
    rf"#{_MATE}",
    rf"\*(?:解析|検討| ).*?{_LABELLED}",  # ShogiGUI and 棋神アナリティクス
    rf"(?=時間 |深さ |評価値 )(?=.*読み筋).*?{_LABELLED}",  # the line below a bare *解析
    rf"#(?:形勢|指し手)\[(?P<score>{_NUMBER})\]",  # K-Shogi and ぴよ将棋
)
_SCORES = [(re.compile(form), form in _BY_THE_PLAYER) for form in _BY_THE_PLAYER + _BY_ANALYSIS]
_SECOND_BEST = re.compile(r"候補 ?(?!1\b)\d")
_ENDED_BY = re.compile(r"(時間切れ|接続切れ|反則手?)にて終局")  # 81Dojo
# One broken byte gets a whole file read as Shift_JIS, in which other encodings often look sound.
_MISREAD_LABEL = re.compile(
    "|".join(
        re.escape(plain(label.encode(encoding).decode("cp932", "ignore")))
        for label in ("評価値", "詰み=", "形勢")
        for encoding in ("utf-8", "euc_jp")
    )
)
_MARKED_NUMBER = re.compile(r"[*#].*\d")


def read_comment(kifu: Kifu, text: str, line: int) -> None:
    """Note what a `plain` comment, without the mark that starts it, says of the latest move.

    A move's first score from its player, and its first from analysis, stand.
    """
    if ended := _ENDED_BY.match(text):
        kifu.end("foul" if ended[1].startswith("反則") else "aborted")
    elif kifu.claim == "none":  # else the comment is on the resignation, and not on a move
        _read_score(kifu, text, line)


def _read_score(kifu: Kifu, text: str, line: int) -> None:
    ply = len(kifu.moves) - 1
    for form, by_the_player in _SCORES:
        if found := form.match(text):
            if MISFIT.match(text, found.end()):  # which may have been one more digit
                kifu.garbled_scores.setdefault(ply, line)
            elif not _SECOND_BEST.search(found[0]):
                scores = kifu.scores if by_the_player and kifu.moves else kifu.analysis
                scores.setdefault(ply, _score(found["score"]))
            return
    if _MARKED_NUMBER.match(text) and (MISFIT.search(text) or _MISREAD_LABEL.search(text)):
        kifu.garbled_scores.setdefault(ply, line)


def _score(text: str) -> float:
    if text[-1].isdecimal():
        return float(text)
    return -CERTAIN if text[0] in "-後上" else CERTAIN
