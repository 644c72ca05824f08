"""YaneuraOu's .pack: games back to back, each a start, moves with scores, and an ending.

| part | bytes |
|---|---|
| start | 1 for the usual position; or 0, an HCP and a u16 move number |
| each move | a u16 Apery code, and an i16 score for the side to move |
| ending | a u16 with the result in both of its squares, and a byte for the reason |

It has no visit counts, so the move played is the policy target.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import CLAIMS, NO_POSITION, Findings
from kifumill_core.formats.scores import PSV_SCALE, game_values
from kifumill_core.formats.teacher import hcpe3
from kifumill_core.formats.teacher.game_files import (
    HEADER,
    MOST_PLIES,
    GameBlock,
    GameFormat,
    Offsets,
    at_every_byte,
    is_blank,
    start_sfen,
    u16_at,
)
from kifumill_core.formats.teacher.huffman import HCP, POSITION_BYTES, Bytes, encode_positions
from kifumill_core.formats.teacher.records import NO_WINNER
from kifumill_core.formats.teacher.screening import has_squares
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu
from kifumill_core.formats.text.kifu_import import from_kifu
from kifumill_core.jit import inline, kernel
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import parse_sfen

_USUAL_START, _OWN_START = 1, 0
_START = struct.Struct("<32sH")  # position, move number
_PLY = np.dtype([("move", "<u2"), ("score", "<i2")])
_ENDING_BYTES = 3
_START_BYTES, _PLY_BYTES = _START.size, _PLY.itemsize
_MOVE_LIMIT, _DECLARATION = 2, 10  # reasons
_UNDECIDED: dict[int, Claim] = {3: "interrupted", 4: "aborted", 5: "foul"}
"""By reason: endings that say nothing of who stood better. The second is a loss on time."""


@kernel
def _walk(data: Bytes, enough: int, ends: Offsets, places: Offsets) -> tuple[int, int, bool]:
    games = moves = at = 0
    while games + moves < enough and at < len(data):
        kind, first, at = data[at], moves, at + 1
        if kind == _OWN_START and at + _START_BYTES > len(data):
            break
        if kind != _USUAL_START:
            if kind != _OWN_START or is_blank(data, at, _START_BYTES):
                return games, moves, True
            at += _START_BYTES
        while at + _ENDING_BYTES <= len(data) and not _is_ending(u16_at(data, at)):
            if not has_squares(u16_at(data, at)) or moves - first == MOST_PLIES:
                return games, moves, True
            places[moves], moves, at = at, moves + 1, at + _PLY_BYTES
        if at + _ENDING_BYTES > len(data):
            break
        result, reason, at = data[at] & 127, data[at + 2], at + _ENDING_BYTES
        if result > 2 or not (result or reason):  # no draw is by resignation
            return games, moves, True
        ends[games, 0], ends[games, 1], games = at, moves, games + 1
    return games, moves, False


@inline
def _is_ending(code: int) -> bool:
    return code & 127 == code >> 7


def _headers(block: GameBlock) -> NDArray[Any]:
    data, starts, ends = block.data, block.bounds[:-1], block.bounds[1:]
    headers, own = np.zeros(len(starts), HEADER), data[starts] == _OWN_START
    headers["start"] = encode_positions(HCP, parse_sfen(START_SFEN), np.zeros(1, np.uint16))
    headers["start"][own] = data[starts[own, None] + 1 + np.arange(POSITION_BYTES)]
    winners, reasons = data[ends - _ENDING_BYTES] & 127, data[ends - 1]
    results = hcpe3.RESULT_BYTES[np.where(np.isin(reasons, [*_UNDECIDED]), NO_WINNER, winners)]
    results[(winners == 0) & (reasons == _MOVE_LIMIT)] = hcpe3.MOVE_LIMIT
    results[(winners > 0) & (reasons == _DECLARATION)] |= hcpe3.DECLARATION
    headers["plies"], headers["result"] = block.plies, results
    return headers


def _first_move_numbers(block: GameBlock) -> NDArray[np.int32]:
    starts = block.bounds[:-1]
    numbers, own = np.ones(len(starts), np.int32), block.data[starts] == _OWN_START
    numbers[own] = at_every_byte(block.data, "<u2")[starts[own] + 1 + POSITION_BYTES]
    return np.maximum(numbers, 1)


def _moves_at(data: bytes) -> int:
    return 1 if data[0] == _USUAL_START else 1 + _START.size


def _could_begin(data: bytes) -> bool:
    return not data or len(data) < _moves_at(data) or bool(_start(data))


def _start(data: bytes) -> str:
    if data[0] == _USUAL_START:
        return START_SFEN
    position, number = _START.unpack_from(data, 1)
    return start_sfen(position, max(number, 1))


def _examine(data: bytes, place: str, scale: float) -> Findings:
    if not (sfen := _start(data)):
        yield Fault(place, NO_POSITION)
        return
    plies = np.frombuffer(data[_moves_at(data) : -_ENDING_BYTES], _PLY)
    result, reason = data[-_ENDING_BYTES] & 127, data[-1]
    claim = "move_limit" if (result, reason) == (0, _MOVE_LIMIT) else CLAIMS[result]
    codes, values = plies["move"].tolist(), game_values(plies["score"], scale).tolist()
    kifu = Kifu(0, sfen, codes, [0] * len(codes), values=dict(enumerate(values)))
    kifu.claim = _UNDECIDED.get(reason, claim)
    for found in from_kifu(kifu, place=place):
        yield found if isinstance(found, Fault) else found.with_exact_scores(plies["score"], scale)


PACK_FORMAT = GameFormat(
    name="pack",
    extensions=(".pack",),
    scale=PSV_SCALE,
    counts_mate_plies=True,
    walk=_walk,
    headers=_headers,
    could_begin=_could_begin,
    examine=_examine,
    first_move_numbers=_first_move_numbers,
    may_lack_result=True,
)
