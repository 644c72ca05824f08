"""Reads CSA game records, versions 1 to 3, any number to a file."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from kifumill_core.formats.text.comments import read_comment
from kifumill_core.formats.text.csa.aobazero import is_search_comment, read_search_comment
from kifumill_core.formats.text.csa.notation import ENDINGS, PIECE_NAMES, SIGNS, SQUARES
from kifumill_core.formats.text.csa.sent_scores import SENT_SCORE, SentScores
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu, plain_lines, quote
from kifumill_core.formats.text.pieces import (
    FULL_SET,
    WHITE_PIECE,
    count_absent,
    square_at,
)
from kifumill_core.formats.text.scribe import DROPPED, Scribe, Spelling
from kifumill_core.formats.text.splitting import Line, Role, read_records
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.pieces import GOLD
from kifumill_core.shogi.sfen import Setup, parse_sfen
from kifumill_core.system.errors import KifumillError

_PIECE = "|".join(PIECE_NAMES[1:])
_MOVE = re.compile(rf"([+-])(00|[1-9][1-9])([1-9][1-9])({_PIECE})")
_ROW = re.compile(rf"P([1-9])((?:\s*(?:\*|[+-](?:{_PIECE}))){{9}})")
_PLACEMENTS = re.compile(rf"P([I+-])((?>(?:(?:00|[1-9][1-9])(?:{_PIECE}|AL))*))")
_TIME_OR_VERSION = re.compile(r"[TV]-?[\d.]*")
# `Key:Value`, BEGIN and END come from the servers' protocol, and I+ and I- from 81Dojo.
_HEADER = re.compile(r"\$|[NI][+-]|[A-Z][A-Za-z_]+[+-]?:|(?:BEGIN|END) ")
_MOVE_LIMIT = re.compile(r"['$]?max_moves:(.*)", re.IGNORECASE)
# shogi-server logs a lost connection as %TORYO, and only its summary tells the two apart.
_VERDICTS: dict[Claim, re.Pattern[str]] = {
    "aborted": re.compile(r"'summary:(?:abnormal|time[ _]up)|#(?:TIME_UP|ABNORMAL)"),
    "foul": re.compile(r"'summary:(?:illegal[ _]move|uchifuzume|oute_kaihimore)|#ILLEGAL_"),
    "interrupted": re.compile("#CHUDAN"),
}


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
    if text[0] in "'#" or _HEADER.match(text):  # free text, in which a comma is a comma
        return [text]
    # AobaZero's values are also met without the quote that makes them a comment.
    body, mark, comment = (text if "'" in text else text.replace(",v=", ",'v=", 1)).partition("'")
    parts = body.split(",") if body.startswith("P") else body.replace(",", " ").split()
    return [part.strip() for part in [*parts, mark + comment] if part.strip()]


class _Parser:
    def __init__(self) -> None:
        self._kifu = Kifu()
        self._board = np.zeros(81, np.uint8)
        self._hands = np.zeros((2, 7), np.uint8)
        self._ranks: list[int] = []
        self._scribe: Scribe | None = None
        self._sent_scores = SentScores()
        self._last_line = 0

    def feed(self, line: int, text: str) -> None:
        if move := _MOVE.fullmatch(text):
            self._move(line, move)
        elif limit := _MOVE_LIMIT.match(text):
            self._kifu.set_move_limit(limit[1])
        elif text[0] in "'#":
            self._comment(line, text)
        elif text in ("+", "-") and self._scribe is None:
            self._begin(line, SIGNS.index(text))
        elif text[0] == "%" and text[1:] in ENDINGS:
            self._kifu.end(ENDINGS[text[1:]])
        elif row := _ROW.fullmatch(text):
            self._kifu.line = self._kifu.line or line
            self._row(int(row[1]), row[2])
        elif placements := _PLACEMENTS.fullmatch(text):
            self._kifu.line = self._kifu.line or line
            self._place(placements[1], re.findall(r"(\d\d)(..)", placements[2]))
        elif not (_HEADER.match(text) or _TIME_OR_VERSION.fullmatch(text)):
            raise KifumillError(f"{quote(text)} is not CSA: correct it, or start a comment with '")
        self._last_line = line

    def finish(self) -> Kifu | None:
        if self._scribe is None and self._kifu.line:
            raise KifumillError("the position does not say who moves: add a line with + or -")
        self._sent_scores.place(self._kifu)
        return self._kifu if self._scribe else None

    def _comment(self, line: int, text: str) -> None:
        kifu = self._kifu
        if sent := SENT_SCORE.match(text):
            if kifu.claim == "none":
                self._sent_scores.note_score(sent, has_own_line=line != self._last_line)
        elif text.startswith("'*"):
            read_comment(kifu, text[2:], line)
        elif is_search_comment(text):
            if self._scribe and kifu.moves and kifu.claim == "none" and not kifu.bad_move:
                read_search_comment(kifu, text, self._scribe.board_before)
        else:
            for claim, verdict in _VERDICTS.items():
                if verdict.match(text):
                    kifu.end(claim)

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
            square, kind = SQUARES[digits], PIECE_NAMES.index(name)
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

    def _begin(self, line: int, side: int) -> Scribe:
        if self._ranks and sorted(self._ranks) != list(range(1, 10)):
            raise KifumillError("the board above needs each of the rows P1 to P9 once: correct it")
        if not self._kifu.line:
            self._kifu.line = line
            self._place("I", [])
        self._scribe = Scribe(self._kifu, Setup(self._board, self._hands, side, 1))
        return self._scribe

    def _move(self, line: int, move: re.Match[str]) -> None:
        sign, origin, target, name = move.groups()
        side, kind, hints = SIGNS.index(sign), PIECE_NAMES.index(name), DROPPED * (origin == "00")
        spelling = Spelling(move[0], side, kind, SQUARES.get(origin), SQUARES[target], None, hints)
        (self._scribe or self._begin(line, side)).add(spelling, line)
        self._sent_scores.note_move(move[0])
