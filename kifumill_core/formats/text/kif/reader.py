"""Reads the main line of KIF and KI2 records, which differ only in how they list the moves.

KIF has a numbered move a line, with its origin. KI2 has several, each after ▲ or △, without one.
The patterns here see lines with their full-width forms made plain, and single spaces.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from kifumill_core.formats.text.comments import read_comment
from kifumill_core.formats.text.kif.notation import KINDS, PIECE, SIDES, numeral
from kifumill_core.formats.text.kif.start import StartLines
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu, plain_lines, quote
from kifumill_core.formats.text.pieces import square_at
from kifumill_core.formats.text.scribe import DROPPED, HINTS, Scribe, Spelling
from kifumill_core.formats.text.splitting import Line, Role, read_records
from kifumill_core.system.errors import KifumillError

_MARKS = {"▲": 0, "▼": 0, "☗": 0, "△": 1, "▽": 1, "☖": 1}
# A summary is searched for these in this order.
_ENDINGS: dict[str, Claim] = {
    "切れ": "aborted",
    "時間切れ": "aborted",
    "接続切れ": "aborted",
    "切断": "aborted",
    "Time-up": "aborted",
    "不戦": "aborted",
    "反則": "foul",
    "中断": "interrupted",
    "投了": "resign",
    "不詰": "none",
    "詰": "mate",
    "入玉勝ち": "declaration",
    "入玉宣言": "declaration",
    "宣言勝ち": "declaration",
    "千日手": "repetition",
    "持将棋": "move_limit",
    "最大手数": "move_limit",
    "引き分け": "draw",
    "封じ手": "none",
}
_MARK = f"[{''.join(_MARKS)}]"
_MOVE = re.compile(
    rf"(?:(?P<number>\d{{1,6}}) ?{_MARK}?|(?P<mark>{_MARK})) ?"
    r"(?P<move>(?:(?P<file>[1-9]) ?(?P<rank>[1-9一二三四五六七八九]) ?同?|[同仝]) ?"
    rf"(?P<piece>{PIECE}) ?(?P<hints>[{HINTS}]{{0,2}}) ?(?:不成|生|(?P<promotes>成))? ?"
    rf"(?:(?P<drop>{DROPPED}|\(00\))|\( ?(?P<origin>[1-9]{{2}}) ?\)"
    r"|(?=(?:\( ?\d+:[^)]*\))? ?\+?$)))"  # with neither, only its time may follow
)
_ENDING = re.compile(rf"(?:\d{{1,6}} ?)?{_MARK}? ?({'|'.join(_ENDINGS)})[^ :(]*+(?! ?:)")
_KI2_PART = re.compile(f"(?={_MARK}|まで)")
_HEADER = re.compile(r"(\d++[^ :(]+|[^\d:*#&|][^:]*):(.*)")
_PLAYER = re.compile("[先下後上]手 ?:")
_DECORATION = re.compile(r"[#&]|\+-+\+|9 ?8 ?7 ?6 ?5 ?4 ?3 ?2 ?1|手数|盤面[回反]転")


def read_kif(lines: Iterable[str]) -> Iterator[Kifu | Fault]:
    """The main line of each KIF or KI2 game in a file's lines."""
    statements = (
        Line(number, statement, _role(statement))
        for number, text in plain_lines(lines)
        for statement in _statements(" ".join(text.split()))
    )
    return read_records(statements, _opens_game, _Parser)


def _statements(text: str) -> list[str]:
    """A line of KI2 moves gives each of them."""
    if text[0] not in _MARKS:
        return [text]
    return [part.strip() for part in _KI2_PART.split(text) if part]


def _role(text: str) -> Role:
    if _MOVE.match(text) or _ENDING.match(text) or text.startswith(("まで", "変化")):
        return Role.PLAY
    if text.startswith(("手合割", "|")):
        return Role.START
    return Role.HEADER if text.startswith("手数-") or _HEADER.match(text) else Role.OTHER


def _opens_game(last_play: str, headers: Sequence[Line], play: str) -> bool:
    """Headers after a move open a new game if the moves start again, or a position is given."""
    last, number = _number(last_play), _number(play)
    if number == 1:
        return not last_play.startswith("変化")
    sums_up = play.startswith("まで") and _ENDING.match(last_play)
    if sums_up or (last is not None and number == last + 1):
        return any(line.text[0] == "|" for line in headers)
    if number is None and _MOVE.match(play):  # KI2 has no numbers to go by
        ended = not (_MOVE.match(last_play) or last_play.startswith("変化"))
        if ended or any(_PLAYER.match(line.text) for line in headers):
            return True
    return any(line.role is Role.START for line in headers)


def _number(play: str) -> int | None:
    if move := _MOVE.match(play):
        return int(move["number"]) if move["number"] else None
    return int(digits[0]) if (digits := re.match(r"\d{1,6}", play)) else None


class _Parser:
    def __init__(self) -> None:
        self._kifu = Kifu()
        self._start = StartLines()
        self._scribe: Scribe | None = None
        self._number: int | None = None
        self._in_variation = False

    def feed(self, line: int, text: str) -> None:
        if self._in_variation or text.startswith("変化"):
            self._in_variation = True
        elif move := _MOVE.match(text):
            self._move(line, move)
        elif text[0] == "*":
            read_comment(self._kifu, text[1:], line)
        elif text.startswith("まで"):
            self._kifu.end(_summary(text))
        elif ending := _ENDING.match(text):
            self._kifu.end(_ENDINGS[ending[1]])
        elif self._start.take(text):
            self._kifu.line = self._kifu.line or line
        elif header := _HEADER.match(text):
            if header[1].strip() == "最大手数":
                self._kifu.set_move_limit(header[2])
        elif not _DECORATION.match(text):
            raise KifumillError(
                f"{quote(text)} is not KIF or KI2: write moves like 1 ７六歩(77) or ▲７六歩, and "
                "comments after *"
            )

    def finish(self) -> Kifu | None:
        if self._scribe is None and self._kifu.line:
            self._begin(None)
        if self._kifu.move_limit and self._number:  # a record may start in the middle of its game
            self._kifu.move_limit -= self._number - len(self._kifu.moves)
        return self._kifu if self._scribe else None

    def _begin(self, first_mover: int | None) -> Scribe:
        self._scribe = Scribe(self._kifu, self._start.setup(first_mover))
        return self._scribe

    def _move(self, line: int, move: re.Match[str]) -> None:
        self._kifu.line = self._kifu.line or line
        spelling = _spelling(move)
        scribe = self._scribe or self._begin(spelling.side)
        if move["number"]:
            number = int(move["number"])
            if self._number is not None and number != self._number + 1:
                raise KifumillError(
                    f"move {number} follows move {self._number}: correct the record"
                )
            self._number = number
        scribe.add(spelling, line)


def _spelling(move: re.Match[str]) -> Spelling:
    return Spelling(
        text=move["move"].strip(),
        side=_MARKS.get(move["mark"]),
        kind=KINDS[move["piece"]],
        origin=square_at(*map(int, move["origin"])) if move["origin"] else None,
        target=square_at(int(move["file"]), numeral(move["rank"])) if move["file"] else None,
        promotes=bool(move["promotes"]),
        hints=DROPPED if move["drop"] else move["hints"],
    )


def _summary(text: str) -> Claim:
    """What the closing line, such as まで64手で後手の勝ち, says."""
    for word, claim in _ENDINGS.items():
        if word in text:
            return claim
    if winner := re.search("([先下後上])手の?勝ち", text):
        return "white" if SIDES[winner[1]] else "black"
    return "none"
