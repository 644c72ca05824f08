"""Reads the main line of KIF game records. Lines arrive with their full-width forms made plain."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kifumill_core.formats.kif.notation import LONG_NAMES, NUMERALS, PIECE_NAMES, STARTS
from kifumill_core.formats.kifu import Claim, Fault, Kifu, plain_lines, quote
from kifumill_core.formats.pieces import WHITE_PIECE, Step, Tracker, square_at
from kifumill_core.formats.splitting import Line, Role, read_records
from kifumill_core.shogi.pieces import GOLD
from kifumill_core.shogi.sfen import Setup, format_sfen, parse_sfen
from kifumill_core.system.errors import KifumillError

_KINDS = {name: kind for kind, name in enumerate(PIECE_NAMES)}
_KINDS |= {long: _KINDS[short] for short, long in LONG_NAMES.items()}
_KINDS |= {"王": _KINDS["玉"], "竜": _KINDS["龍"]}
_SIDES = {"先": 0, "下": 0, "後": 1, "上": 1}
_ENDINGS: dict[str, Claim] = {
    "投了": "resign",
    "詰み": "mate",
    "入玉勝ち": "declaration",
    "入玉宣言": "declaration",
    "宣言勝ち": "declaration",
    "千日手": "repetition",
    "持将棋": "move_limit",
    "最大手数": "move_limit",
    "引き分け": "draw",
    "反則": "foul",
    "切れ負け": "aborted",
    "時間切れ": "aborted",
    "Time-up": "aborted",
    "中断": "aborted",
    "不戦": "aborted",
    "封じ手": "none",
    "不詰": "none",
}
_PIECE = "|".join(list(_KINDS)[1:])
_MOVE = re.compile(
    r"(?P<number>\d{1,6})\s*[▲△☗☖]?(?:同\s*|(?P<file>[1-9])(?P<rank>[1-9一二三四五六七八九]))"
    rf"(?P<piece>{_PIECE})[左右直上引寄]*(?:打|(?:不成|(?P<promotes>成))?\((?P<origin>[1-9]{{2}})\))"
)
_ENDING = re.compile(rf"(?:\d+\s*[▲△☗☖]?)?({'|'.join(_ENDINGS)})")
_ROW = re.compile(rf"\|((?:\s*[v^]?(?:・|{_PIECE})){{9}})\s*\|")
_HEADER = re.compile(r"([^\d:*#&|][^:]*?)\s*:\s*(.*)")
_DECORATION = re.compile(r"[#&]|\+-+\+|9\s*8\s*7\s*6\s*5\s*4\s*3\s*2\s*1|手数|盤面[回反]転")
_SCORE = re.compile(r"\*(?:[*#]評価値=|\*対局.*? 評価値 )([+-]?\d{1,12})")
_BROKEN_OFF = re.compile(r"\*(時間|接続)切れにて終局|まで.*(切れ|切断|中断)")


def read_kif(lines: Iterable[str]) -> Iterator[Kifu | Fault]:
    """The main line of each game in a file's lines."""
    marked = (Line(number, text, _role(text)) for number, text in plain_lines(lines))
    return read_records(marked, _opens_game, _Parser)


def _role(text: str) -> Role:
    if _MOVE.match(text) or text.startswith(("まで", "変化")):
        return Role.PLAY
    if text.startswith(("手合割", "|")):
        return Role.START
    if text.startswith("手数-") or _HEADER.fullmatch(text):
        return Role.HEADER
    return Role.PLAY if _ENDING.match(text) else Role.OTHER


def _opens_game(last_play: str, headers: Sequence[Line], play: str) -> bool:
    """Headers after a move open a new game if the moves start again, or a position is given."""
    last, number = (
        int(found[0]) if (found := re.match(r"\d{1,6}", text)) else None
        for text in (last_play, play)
    )
    if number == 1:
        return not last_play.startswith("変化")
    if last is not None and number == last + 1:
        return any(line.text[0] == "|" for line in headers)
    return any(line.role is Role.START for line in headers)


class _Parser:
    def __init__(self) -> None:
        self._kifu = Kifu()
        self._start_name = "平手"
        self._rows: list[str] = []
        self._hands = np.zeros((2, 7), np.uint8)
        self._turn: int | None = None
        self._tracker: Tracker | None = None
        self._number: int | None = None
        self._in_variation = False

    def feed(self, line: int, text: str) -> None:
        if self._in_variation or text.startswith("変化"):
            self._in_variation = True
        elif move := _MOVE.match(text):
            self._move(line, move)
        elif _BROKEN_OFF.match(text):
            self._kifu.end("aborted")
        elif text[0] == "*":
            if score := _SCORE.match(text):
                self._kifu.add_score(int(score[1]))
        elif text.startswith("まで"):
            self._kifu.end(_summary(text))
        elif header := _HEADER.fullmatch(text):
            self._header(line, *header.groups())
        elif ending := _ENDING.match(text):
            self._kifu.end(_ENDINGS[ending[1]])
        elif row := _ROW.match(text):
            self._kifu.line = self._kifu.line or line
            self._rows.append(row[1])
        elif text[0] in _SIDES and text[1:] == "手番":
            self._turn = _SIDES[text[0]]
        elif not _DECORATION.match(text):
            raise KifumillError(
                f"{quote(text)} is not KIF: write moves like 1 ７六歩(77), and comments after *"
            )

    def finish(self) -> Kifu | None:
        if self._tracker is None and self._kifu.line:
            self._begin()
        return self._kifu if self._tracker else None

    def _header(self, line: int, key: str, value: str) -> None:
        if self._tracker is not None:
            return
        if key == "手合割":
            self._kifu.line, self._start_name = line, value or "平手"
        elif key[0] in _SIDES and key[1:] == "手の持駒" and value != "なし":
            for name, count in re.findall(r"(\S)([\d一二三四五六七八九十]*)", value):
                number = int(count[:3]) if count.isdecimal() else _numeral(count or "一")
                if not (0 < _KINDS.get(name, 0) <= GOLD and 0 < number <= 18):
                    raise KifumillError(f"{quote(value)} is no hand: write one like 角　歩二")
                self._hands[_SIDES[key[0]], _KINDS[name] - 1] = number

    def _begin(self) -> Tracker:
        if self._rows:
            start = Setup(self._diagram(), self._hands, self._turn or 0, 1)
        else:
            named = STARTS.get(self._start_name) or STARTS.get(f"{self._start_name}ち")
            if named is None:
                raise KifumillError(
                    f"手合割 {quote(self._start_name)} is no known start: add a board diagram"
                )
            usual = parse_sfen(named)
            turn = usual.turn if self._turn is None else self._turn
            start = Setup(usual.board, self._hands, turn, 1)
        self._kifu.start_sfen = format_sfen(start)
        self._tracker = Tracker(start)
        return self._tracker

    def _diagram(self) -> np.ndarray:
        if len(self._rows) != 9:
            raise KifumillError(f"the diagram above has {len(self._rows)} rows: give it nine")
        board = np.zeros(81, np.uint8)
        for rank, row in enumerate(self._rows, 1):
            for index, (mark, name) in enumerate(re.findall(rf"・|(v?)({_PIECE})", row)):
                board[square_at(9 - index, rank)] = _KINDS.get(name, 0) + WHITE_PIECE * bool(mark)
        return board

    def _move(self, line: int, move: re.Match[str]) -> None:
        self._kifu.line = self._kifu.line or line
        tracker, number = self._tracker or self._begin(), int(move["number"])
        if self._number is not None and number != self._number + 1:
            raise KifumillError(f"move {number} follows move {self._number}: correct the record")
        self._number = number
        kind = _KINDS[move["piece"]]
        origin = square_at(*map(int, move["origin"])) if move["origin"] else None
        if kind > GOLD if origin is None else tracker.own_kind(origin) != kind:
            raise KifumillError(f"{move[0]} is illegal, as the mover has no such piece there")
        step = Step(tracker.side, kind, origin, self._target(move), bool(move["promotes"]))
        tracker.play(step)
        self._kifu.add_move(step.code, line)

    def _target(self, move: re.Match[str]) -> int:
        if move["file"]:
            rank = move["rank"]
            return square_at(int(move["file"]), int(rank) if rank.isdecimal() else _numeral(rank))
        if not self._kifu.moves:
            raise KifumillError("同 has no move before it: name the square")
        return self._kifu.moves[-1] & 127


def _numeral(text: str) -> int:
    return NUMERALS.index(text) if text in NUMERALS else 0


def _summary(text: str) -> Claim:
    """What the closing line, such as まで64手で後手の勝ち, says."""
    for word, claim in _ENDINGS.items():
        if word in text:
            return claim
    if winner := re.search("([先下後上])手の勝ち", text):
        return "white" if _SIDES[winner[1]] else "black"
    return "none"
