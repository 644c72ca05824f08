"""The start position of a KIF or KI2 record: a handicap's name, or a diagram with hands."""

import re

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.text.kif.notation import KINDS, PIECE, SIDES, named_start, numeral
from kifumill_core.formats.text.kifu import quote
from kifumill_core.formats.text.pieces import WHITE_PIECE, square_at
from kifumill_core.shogi.pieces import GOLD
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

_ROW = re.compile(rf"\|((?: ?[v^]?(?:・|{PIECE})){{9}}) ?\|")
_NAME = re.compile(r"手合割 ?: ?(.*)")
_HAND = re.compile(r"([先下後上])手の?持ち?駒 ?: ?(.*)")
_TURN = re.compile(r"(?:手番 ?: ?)?([先下後上])手番$|手番 ?: ?([先下後上])手")


class StartLines:
    """Gathers the lines that give the position, in any order."""

    def __init__(self) -> None:
        self._name = ""
        self._rows: list[str] = []
        self._hands = np.zeros((2, 7), np.uint8)
        self._turn: int | None = None

    def take(self, text: str) -> bool:
        """Note a line if it is one of them, and say whether it was."""
        if name := _NAME.match(text):
            self._name = name[1]
        elif row := _ROW.match(text):
            self._rows.append(row[1])
        elif hand := _HAND.match(text):
            self._hand(SIDES[hand[1]], hand[2])
        elif turn := _TURN.match(text):
            self._turn = SIDES[turn[1] or turn[2]]
        else:
            return False
        return True

    def setup(self, first_mover: int | None) -> Setup:
        """The position. `first_mover` counts only for a diagram that does not say who moves."""
        if self._rows:
            start = Setup(self._diagram(), self._hands, first_mover or 0, 1)
        else:
            start = named_start(self._name)
        hands = self._hands if self._hands.any() else start.hands
        return Setup(start.board, hands, start.turn if self._turn is None else self._turn, 1)

    def _hand(self, side: int, text: str) -> None:
        if text == "なし":
            return
        for name, count in re.findall(r"(\S)([\d一二三四五六七八九十]*)", text):
            number = numeral(count or "一")
            if not (0 < KINDS.get(name, 0) <= GOLD and 0 < number <= 18):
                raise KifumillError(f"{quote(text)} is no hand: write one like 角　歩二")
            self._hands[side, KINDS[name] - 1] = number

    def _diagram(self) -> NDArray[np.uint8]:
        if len(self._rows) != 9:
            raise KifumillError(f"the diagram above has {len(self._rows)} rows: give it nine")
        board = np.zeros(81, np.uint8)
        for rank, row in enumerate(self._rows, 1):
            for index, (mark, name) in enumerate(re.findall(rf"・|(v?)({PIECE})", row)):
                board[square_at(9 - index, rank)] = KINDS.get(name, 0) + WHITE_PIECE * bool(mark)
        return board
