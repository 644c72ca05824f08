"""Reads the main line of JKF records: the JSON kifu format, with any number of games to a file."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from kifumill_core.formats.text.comments import read_comment
from kifumill_core.formats.text.csa.notation import ENDINGS, PIECE_NAMES
from kifumill_core.formats.text.kif.notation import named_start
from kifumill_core.formats.text.kifu import Fault, Kifu, plain, quote
from kifumill_core.formats.text.pieces import WHITE_PIECE, square_at
from kifumill_core.formats.text.scribe import DROPPED, Scribe, Spelling
from kifumill_core.formats.text.splitting import check_size
from kifumill_core.shogi.pieces import GOLD
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

_PRESETS = {
    "HIRATE": "平手",
    "KY": "香落ち",
    "KY_R": "右香落ち",
    "KA": "角落ち",
    "HI": "飛車落ち",
    "HIKY": "飛香落ち",
    "5_L": "左五枚落ち",
    "7_L": "左七枚落ち",
    "7_R": "右七枚落ち",
} | {str(count): f"{count}枚落ち" for count in (2, 3, 4, 5, 6, 8, 10)}
_HINTS = dict(zip("LCRUMDH", f"左直右上寄引{DROPPED}", strict=True))
_BLANKS = re.compile(r"\s*")
_Side = Literal[0, 1]
_Nine = msgspec.Meta(min_length=9, max_length=9)
_Digit = Annotated[int, msgspec.Meta(ge=0, le=9)]
_Hand = dict[str, Annotated[int, msgspec.Meta(ge=0, le=18)]]


class _Place(msgspec.Struct):
    x: _Digit
    y: _Digit


class _Move(msgspec.Struct):
    piece: str
    color: _Side | None = None
    origin: _Place | None = msgspec.field(default=None, name="from")
    to: _Place | None = None
    same: bool | None = None
    promote: bool | None = None
    relative: str | None = None


class _Entry(msgspec.Struct):
    move: _Move | None = None
    special: str | None = None
    comments: list[str] | None = None


class _Square(msgspec.Struct):
    color: _Side | None = None
    kind: str | None = None


class _Diagram(msgspec.Struct):
    color: _Side
    board: Annotated[list[Annotated[list[_Square], _Nine]], _Nine]
    """By file, then by rank."""
    hands: tuple[_Hand, _Hand]


class _Initial(msgspec.Struct):
    preset: str = "OTHER"
    data: _Diagram | None = None


class _Record(msgspec.Struct):
    moves: list[_Entry]
    header: dict[str, Any] | None = None
    initial: _Initial | None = None


def read_jkf(lines: Iterable[str]) -> Iterator[Kifu | Fault]:
    """The games in a file's lines, one after another or in one array.

    A fault gives the line on which its game starts, and the move or the JSON path within it.
    """
    for first_line, text in _chunks(lines):
        for found in _documents(first_line, text):
            if isinstance(found, Fault):
                yield found
                continue
            line, document = found
            for game in document if isinstance(document, list) else [document]:
                try:
                    yield _kifu(msgspec.convert(game, _Record), line)
                except (msgspec.ValidationError, UnicodeError) as error:
                    yield Fault(f"line {line}", f"this is not JKF ({str(error)[:200]}): correct it")
                except KifumillError as error:
                    yield Fault(f"line {line}", str(error))


def _chunks(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Runs of whole documents, by first line. Inside one, no { follows a } without a comma."""
    chunk: list[str] = []
    first, characters, closed = 1, 0, False
    for number, line in enumerate(lines, 1):
        if closed and line.lstrip().startswith("{"):
            yield first, "\n".join(chunk)
            chunk, first, characters = [], number, 0
        chunk.append(line)
        characters += len(line)
        closed = line.rstrip().endswith("}") if line.strip() else closed
        check_size(number, len(chunk), characters)
    yield first, "\n".join(chunk)


def _documents(line: int, text: str) -> Iterator[tuple[int, Any] | Fault]:
    """Each JSON value with its line. `line` is that of the text's start."""
    first, decoder, start, end = line, json.JSONDecoder(strict=False), 0, 0
    while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
        line, start = line + text.count("\n", start, blanks.end()), blanks.end()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            yield Fault(
                f"line {first + error.lineno - 1}", f"this is not JSON ({error.msg}): correct it"
            )
            return
        except (RecursionError, ValueError):
            yield Fault(f"line {line}", "this JSON nests too deep or has a huge number: correct it")
            return
        yield line, document


def _kifu(record: _Record, line: int) -> Kifu:
    kifu, header = Kifu(line), record.header or {}
    kifu.set_move_limit(plain(str(header.get("最大手数", ""))))
    scribe = Scribe(kifu, _start(record.initial, plain(str(header.get("手合割", "")))))
    # A move without an origin is a drop, except in a record made from KI2, where none has one.
    from_ki2 = not (record.initial and record.initial.data) and not any(
        entry.move and entry.move.origin for entry in record.moves
    )
    for entry in record.moves:
        if entry.move:
            scribe.add(_spelling(entry.move, from_ki2), line)
        elif entry.special:
            if entry.special not in ENDINGS:
                raise KifumillError(
                    f"{quote(entry.special)} is no ending, such as TORYO: correct it"
                )
            kifu.end(ENDINGS[entry.special])
        for comment in entry.comments or ():
            for text in comment.split("\n"):
                read_comment(kifu, plain(text), line)
    return kifu


def _start(initial: _Initial | None, handicap: str) -> Setup:
    if initial is None:
        return named_start(handicap)
    if initial.preset in _PRESETS:
        return named_start(_PRESETS[initial.preset])
    if initial.data is None:
        raise KifumillError(f"the preset {quote(initial.preset)} is no known start: add its data")
    board, hands = np.zeros(81, np.uint8), np.zeros((2, 7), np.uint8)
    for index, square in enumerate(square for file in initial.data.board for square in file):
        if square.kind:
            board[index] = _kind(square.kind) + WHITE_PIECE * (square.color or 0)
    for side, hand in enumerate(initial.data.hands):
        for name in filter(hand.get, hand):
            if _kind(name) > GOLD:
                raise KifumillError(f"no hand can hold a {name}: correct the position")
            hands[side, _kind(name) - 1] = hand[name]
    return Setup(board, hands, initial.data.color, 1)


def _spelling(move: _Move, from_ki2: bool) -> Spelling:
    kind, origin, target = _kind(move.piece), _square(move.origin), _square(move.to)
    if target is None and not move.same:
        raise KifumillError(f"a move of a {move.piece} goes to no square: give it `to`")
    hints = "".join(_HINTS.get(letter, "") for letter in (move.relative or "")[:2])
    hints = hints or ("" if from_ki2 else DROPPED)
    text = f"{move.piece} to {move.to.x}{move.to.y}" if move.to else f"同 {move.piece}"
    return Spelling(text, move.color, kind, origin, target, move.promote, hints)


def _square(place: _Place | None) -> int | None:
    """A record made from CSA may give a drop the origin 0, 0."""
    return square_at(place.x, place.y) if place and place.x and place.y else None


def _kind(name: str) -> int:
    if name not in PIECE_NAMES[1:]:
        raise KifumillError(f"{quote(name)} is no piece, such as FU: correct it")
    return PIECE_NAMES.index(name)
