"""Turns moves as records spell them into codes. CSA, KIF, KI2 and JKF all pass through here."""

from typing import NamedTuple

from kifumill_core.formats.text.kifu import NO_MOVE, Kifu
from kifumill_core.formats.text.pieces import Step, Tracker
from kifumill_core.shogi.pieces import DRAGON, GOLD, HORSE, LAST_SQUARE, PROMOTED
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.sfen import Setup, format_sfen
from kifumill_core.system.errors import KifumillError

DROPPED = "打"
# By the sign of the ranks that the piece gains.
_MOTIONS = {"上": 1, "行": 1, "入": 1, "直": 1, "寄": 0, "引": -1}
HINTS = "左右" + "".join(_MOTIONS)
"""The words by which Japanese notation tells apart pieces that reach the same square."""


class Spelling(NamedTuple):
    """What a record says of one move."""

    text: str
    """For messages."""
    side: int | None
    """None if the record does not say."""
    kind: int
    origin: int | None
    """None for a drop, and where the record leaves it to the rules."""
    target: int | None
    """None for 同, the square of the move before."""
    promotes: bool | None
    """None if `kind` may be the piece after its promotion, as in CSA."""
    hints: str = ""
    """`DROPPED`, or any of `HINTS`."""


class Scribe:
    """Writes moves into a `Kifu`, and follows the pieces as it does.

    A move that fits no piece raises nothing here, since it may be the foul that ended the game.
    It is noted as the kifu's `bad_move`, which `replay` reports.
    """

    def __init__(self, kifu: Kifu, start: Setup) -> None:
        kifu.start_sfen = format_sfen(start)
        self._kifu, self._tracker = kifu, Tracker(start)
        self._position: Position | None = None  # only for moves that give no origin
        self.board_before = self._tracker.board.copy()
        """The 81 squares before the latest move, as in a `Setup`."""

    def add(self, move: Spelling, line: int) -> None:
        """Add the next move. Raises KifumillError if the record has already ended."""
        code = NO_MOVE
        if not self._kifu.bad_move:
            try:
                step = self._step(move)
            except KifumillError as error:
                self._kifu.bad_move = f"{move.text}, {error}"
            else:
                code, self.board_before = step.code, self._tracker.board.copy()
                self._tracker.play(step)
        self._kifu.add_move(code, line)

    def _step(self, move: Spelling) -> Step:
        side, kind, promotes = self._tracker.side, move.kind, bool(move.promotes)
        if move.side not in (None, side):
            raise KifumillError("is out of turn: correct the record")
        if move.target is None and not self._kifu.moves:
            raise KifumillError("has no move before it for 同 to follow: name the square")
        target = self._kifu.moves[-1] & 127 if move.target is None else move.target
        if move.origin is None and DROPPED not in move.hints:
            return self._find(Step(side, kind, None, target, promotes), move.hints)
        standing = 0 if move.origin is None else self._tracker.own_kind(move.origin)
        if move.promotes is None and 0 < standing < GOLD and kind == standing + PROMOTED:
            kind, promotes = standing, True
        if (kind > GOLD if move.origin is None else kind != standing) or move.origin == target:
            raise KifumillError("is illegal, as the mover has no such piece there")
        if promotes and (move.origin is None or kind >= GOLD):
            raise KifumillError("is illegal, as that piece cannot promote")
        return Step(side, kind, move.origin, target, promotes)

    def _find(self, drop: Step, hints: str) -> Step:
        """A move without an origin is made on the board if the rules allow, and else is a drop."""
        legal = self._legal_codes()
        origins = [
            square
            for square in range(LAST_SQUARE + 1)
            if self._tracker.own_kind(square) == drop.kind
            and drop._replace(origin=square).code in legal
        ]
        meant = _narrow(origins, drop, hints)
        if len(meant) > 1:
            raise KifumillError(f"fits {len(meant)} pieces: say which with 左, 右, 上, 寄 or 引")
        if meant:
            return drop._replace(origin=meant[0])
        if hints or drop.kind > GOLD or drop.code not in legal:
            raise KifumillError("is illegal, as no piece of the mover's can make it")
        return drop

    def _legal_codes(self) -> set[int]:
        """Raises KifumillError if the game has gone wrong before, which `replay` finds first."""
        position = self._position = self._position or Position(self._kifu.start_sfen)
        for code in self._kifu.moves[len(position.move_codes) :]:
            position.push_code(code)
        return set(position.legal_codes())


def _narrow(origins: list[int], move: Step, hints: str) -> list[int]:
    """The origins that fit the hints. Left, right, up and down are as the mover sees them."""
    sign = -1 if move.side else 1
    leftness = {square: sign * (square // 9 - move.target // 9) for square in origins}
    for hint in hints:
        if hint in _MOTIONS:
            gains = {square: sign * (square % 9 - move.target % 9) for square in origins}
            origins = [each for each in origins if max(-1, min(gains[each], 1)) == _MOTIONS[hint]]
    if "直" in hints:
        return [square for square in origins if not leftness[square]]
    if origins and ("左" in hints or "右" in hints):
        way = 1 if "左" in hints else -1
        furthest = max(way * leftness[square] for square in origins)
        # Of two horses or dragons, one is the left one even if both come from the right.
        if furthest < 0 and move.kind not in (HORSE, DRAGON):
            return []
        return [square for square in origins if way * leftness[square] == furthest]
    return origins
