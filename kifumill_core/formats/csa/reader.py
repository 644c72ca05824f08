"""Reads CSA game records, versions 1 to 3, any number to a file."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from kifumill_core.formats.csa.notation import PIECE_NAMES, SIGNS
from kifumill_core.formats.kifu import Claim, Fault, Kifu, plain_lines, quote
from kifumill_core.formats.pieces import (
    FULL_SET,
    WHITE_PIECE,
    Step,
    Tracker,
    count_absent,
    square_at,
)
from kifumill_core.formats.splitting import Line, Role, read_records
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.pieces import GOLD, PROMOTED
from kifumill_core.shogi.sfen import Setup, format_sfen, parse_sfen
from kifumill_core.system.errors import KifumillError

_ENDINGS: dict[str, Claim] = {
    "TORYO": "resign",
    "TSUMI": "mate",
    "KACHI": "declaration",
    "SENNICHITE": "repetition",
    "OUTE_SENNICHITE": "foul",
    "MAX_MOVES": "move_limit",
    "JISHOGI": "move_limit",  # what servers and match runners wrote before MAX_MOVES existed
    "HIKIWAKE": "draw",
    "ILLEGAL_MOVE": "foul",
    "+ILLEGAL_ACTION": "foul",
    "-ILLEGAL_ACTION": "foul",
    "TIME_UP": "aborted",
    "CHUDAN": "aborted",
    "ERROR": "aborted",
    "FUZUMI": "none",
}
_PIECE = "|".join(PIECE_NAMES[1:])
_MOVE = re.compile(rf"([+-])(00|[1-9][1-9])([1-9][1-9])({_PIECE})")
_ROW = re.compile(rf"P([1-9])((?:\s*(?:\*|[+-](?:{_PIECE}))){{9}})")
_PLACEMENTS = re.compile(rf"P([I+-])((?:(?:00|[1-9][1-9])(?:{_PIECE}|AL))*)")
_TIME_OR_VERSION = re.compile(r"[TV]-?[\d.]*")
_SCORE = re.compile(r"'\*\*\s*([+-]?\d{1,12})(?![\d.A-Z])")
# shogi-server logs a lost connection as %TORYO, and only this comment tells the two apart.
_BROKEN_OFF = re.compile(r"'summary:(abnormal|time[ _]up)|#(TIME_UP|CHUDAN|ABNORMAL)")


def read_csa(lines: Iterable[str]) -> Iterator[Kifu | Fault]:
    """The games in a file's lines. A slash parts them, and so does a header after the moves."""
    statements = (
        Line(number, statement, _role(statement))
        for number, text in plain_lines(lines)
        for statement in _statements(text)
    )
    return read_records(statements, lambda *_: True, _Parser)


def _role(statement: str) -> Role:
    if statement[0] in "+-%":
        return Role.PLAY
    if statement.startswith(("V", "N+", "N-", "P")):
        return Role.START
    return Role.SEPARATOR if statement == "/" else Role.OTHER


def _statements(text: str) -> list[str]:
    if text.startswith(("'", "#", "$", "N+", "N-")):  # free text, in which a comma is a comma
        return [text]
    body, mark, comment = text.partition("'")
    parts = body.split(",") if body.startswith("P") else body.replace(",", " ").split()
    return [part.strip() for part in [*parts, mark + comment] if part.strip()]


class _Parser:
    def __init__(self) -> None:
        self._kifu = Kifu()
        self._board = np.zeros(81, np.uint8)
        self._hands = np.zeros((2, 7), np.uint8)
        self._ranks: list[int] = []
        self._tracker: Tracker | None = None

    def feed(self, line: int, text: str) -> None:
        if move := _MOVE.fullmatch(text):
            self._move(line, *move.groups())
        elif text[0] in "'#":
            self._comment(text)
        elif text in ("+", "-") and self._tracker is None:
            self._begin(line, SIGNS.index(text))
        elif text[0] == "%" and text[1:] in _ENDINGS:
            self._kifu.end(_ENDINGS[text[1:]])
        elif row := _ROW.fullmatch(text):
            self._kifu.line = self._kifu.line or line
            self._row(int(row[1]), row[2])
        elif placements := _PLACEMENTS.fullmatch(text):
            self._kifu.line = self._kifu.line or line
            self._place(placements[1], re.findall(r"(\d\d)(..)", placements[2]))
        elif not (text.startswith(("$", "N+", "N-")) or _TIME_OR_VERSION.fullmatch(text)):
            raise KifumillError(f"{quote(text)} is not CSA: correct it, or start a comment with '")

    def finish(self) -> Kifu | None:
        if self._tracker is None and self._kifu.line:
            raise KifumillError("the position does not say who moves: add a line with + or -")
        return self._kifu if self._tracker else None

    def _comment(self, text: str) -> None:
        if score := _SCORE.match(text):
            self._kifu.add_score(int(score[1]))
        elif _BROKEN_OFF.match(text):
            self._kifu.end("aborted")

    def _row(self, rank: int, cells: str) -> None:
        self._ranks.append(rank)
        for index, (sign, name) in enumerate(re.findall(r"\*|([+-])(..)", cells)):
            piece = PIECE_NAMES.index(name) + WHITE_PIECE * (sign == "-")
            self._board[square_at(9 - index, rank)] = piece

    def _place(self, mode: str, pieces: list[tuple[str, str]]) -> None:
        """PI starts from the even game and removes pieces. P+ and P- add them."""
        if mode == "I":
            self._board[:] = parse_sfen(START_SFEN).board
        for digits, name in pieces:
            if digits == "00" and mode != "I":
                self._give(SIGNS.index(mode), name)
                continue
            if digits == "00" or name == "AL":
                raise KifumillError(f"{digits}{name} names no piece on the board: correct it")
            square, kind = _square(digits), PIECE_NAMES.index(name)
            if self._board[square] % WHITE_PIECE != (kind if mode == "I" else 0):
                raise KifumillError(f"{digits}{name} does not fit what stands there: correct it")
            self._board[square] = 0 if mode == "I" else kind + WHITE_PIECE * SIGNS.index(mode)

    def _give(self, side: int, name: str) -> None:
        if name == "AL":
            absent = count_absent(Setup(self._board, self._hands, 0, 1))
            self._hands[side] += np.maximum(absent, 0).astype(np.uint8)
            return
        kind = PIECE_NAMES.index(name)
        if kind > GOLD or self._hands[side, kind - 1] >= FULL_SET[kind - 1]:
            raise KifumillError(f"no hand can hold this {name}: correct the position")
        self._hands[side, kind - 1] += 1

    def _begin(self, line: int, side: int) -> Tracker:
        if self._ranks and sorted(self._ranks) != list(range(1, 10)):
            raise KifumillError("the board above needs each of the rows P1 to P9 once: correct it")
        if not self._kifu.line:
            self._kifu.line = line
            self._place("I", [])
        start = Setup(self._board, self._hands, side, 1)
        self._kifu.start_sfen = format_sfen(start)
        self._tracker = Tracker(start)
        return self._tracker

    def _move(self, line: int, sign: str, source: str, target: str, name: str) -> None:
        side, after = SIGNS.index(sign), PIECE_NAMES.index(name)
        tracker = self._tracker or self._begin(line, side)
        origin = None if source == "00" else _square(source)
        kind = after if origin is None else tracker.own_kind(origin)
        promotes = 0 < kind < GOLD and after == kind + PROMOTED
        if side != tracker.side:
            raise KifumillError(f"{sign}{source}{target}{name} is out of turn: correct the record")
        if (after != kind and not promotes) or (origin is None and kind > GOLD):
            raise KifumillError(
                f"{sign}{source}{target}{name} is illegal, as the mover has no such piece there"
            )
        step = Step(side, kind, origin, _square(target), promotes)
        tracker.play(step)
        self._kifu.add_move(step.code, line)


def _square(digits: str) -> int:
    return square_at(int(digits[0]), int(digits[1]))
