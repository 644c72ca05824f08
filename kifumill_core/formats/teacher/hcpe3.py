"""hcpe3: dlshogi's games, each a header, then for every move its score and its visit counts."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import (
    CLAIMS,
    NO_POSITION,
    NO_SKIP,
    BinaryFindings,
    Findings,
    MinorFault,
    Skip,
    Targets,
    result_code,
)
from kifumill_core.formats.scores import SCALE, game_scores, game_values
from kifumill_core.formats.teacher.game_files import (
    IS_MOVE,
    DamageError,
    GameFormat,
    Take,
    read_game_file,
    start_sfen,
)
from kifumill_core.formats.teacher.huffman import HCP, encode_positions
from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.formats.text.kifu_import import from_kifu, visit_targets
from kifumill_core.jit import kernel, signed
from kifumill_core.records.engine_side import EngineSide, engine_side
from kifumill_core.records.game import Game
from kifumill_core.records.values import exact_of
from kifumill_core.shogi.results import Colour
from kifumill_core.shogi.sfen import Setup

_HEADER = struct.Struct("<32sHBB")  # start, moves, result, opponent
_MOVE = struct.Struct("<HhH")  # move, score, candidates
_HEADER_BYTES, _MOVE_BYTES = _HEADER.size, _MOVE.size
_VISIT_BYTES = 4  # move, count
_REPETITION, _DECLARATION, _MOVE_LIMIT = 0x04, 0x08, 0x10
_MOST_CANDIDATES = 593
_MOST_PLIES = 512  # that dlshogi's tools have room for
_ENGINE_COLOURS: tuple[Colour | None, ...] = (None, "black", "white", None)
"""By the opponent byte's two lowest bits. Some programs use the others for other things."""


class _Record(NamedTuple):
    start: bytes
    result: int
    engine_colour: Colour | None
    moves: NDArray[np.int64]
    """(plies, 3): move, score, candidates."""
    visits: NDArray[np.uint16]
    """(all candidates, 2): move, count."""


def write_hcpe3(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    """One record, or for a game that is too long for dlshogi several, each with the result.

    `start` is the game's own start. Scores are for the side to move.
    """
    positions = encode_positions(HCP, start, game.move_codes[: _last_part(game) + 1])
    offsets, codes = game.policy_offsets.tolist(), game.move_codes.tolist()
    full_search = game.full_search.tolist()
    # The weights are 16-bit and sum to at most 65,535, so they serve as visit counts unchanged.
    visits = np.column_stack([game.policy_codes, game.policy_weights]).astype("<u2").tobytes()
    side, exact, parts = engine_side(game), exact_of(game.extra_columns, len(game)), []
    opponent = _ENGINE_COLOURS.index(side.colour if side else None)
    for ply, code in enumerate(codes):
        if ply % _MOST_PLIES == 0:
            plies = min(len(game) - ply, _MOST_PLIES)
            part = slice(ply, ply + plies)
            own = None if exact is None else exact[part]
            scores = game_scores(game.search_values[part], scale, own).tolist()
            parts.append(
                _HEADER.pack(positions[ply].tobytes(), plies, _result_byte(game), opponent)
            )
        low = offsets[ply]
        high = offsets[ply + 1] if full_search[ply] else low
        parts.append(_MOVE.pack(code, scores[ply % _MOST_PLIES], high - low))
        parts.append(visits[low * _VISIT_BYTES : high * _VISIT_BYTES])
    return b"".join(parts)


def _last_part(game: Game) -> int:
    return (len(game) - 1) // _MOST_PLIES * _MOST_PLIES


def _result_byte(game: Game) -> int:
    """One of the six that dlshogi's tools know."""
    if game.winner is None:
        return _MOVE_LIMIT if game.ending == "move_limit" else _REPETITION
    return result_code(game) | (_DECLARATION if game.ending == "declaration" else 0)


def read_hcpe3(file: BinaryIO, scale: float = SCALE, skip: Skip = NO_SKIP) -> BinaryFindings:
    """The games of an hcpe3 file, with visit counts as policy targets, and its faults."""
    return read_game_file(HCPE3, file, scale, skip)


def game_ends(data: NDArray[np.uint8]) -> tuple[NDArray[np.int64], int]:
    """Where each whole game of a file's bytes ends, up to any damage, and their moves in all."""
    found, start, moves = [np.zeros(0, np.int64)], 0, 0
    while True:
        ends = np.empty(1 << 16, np.int64)
        games, plies = _find_ends(data, start, ends)
        if not games:
            return np.concatenate(found), moves
        found.append(ends[:games])
        start, moves = int(ends[games - 1]), moves + plies


@kernel
def _find_ends(data: NDArray[np.uint8], at: int, ends: NDArray[np.int64]) -> tuple[int, int]:
    """`_consume`, fast enough for a file of any size. Gives the games and moves that it passed."""
    moves = 0
    for game in range(len(ends)):
        if at + _HEADER_BYTES > len(data) or not (
            data[at] or data[at + 1]
        ):  # two kings on a square
            return game, moves
        plies, at = signed(data[at + 32]) | signed(data[at + 33]) << 8, at + _HEADER_BYTES
        for _ in range(plies):
            if at + _MOVE_BYTES > len(data):
                return game, moves
            candidates = signed(data[at + 4]) | signed(data[at + 5]) << 8
            at += _MOVE_BYTES + candidates * _VISIT_BYTES
            if candidates > _MOST_CANDIDATES or at > len(data):
                return game, moves
        ends[game], moves = at, moves + plies
    return len(ends), moves


def _consume(take: Take) -> None:
    if not any(header := take(_HEADER.size)):
        raise DamageError
    for _ in range(_HEADER.unpack(header)[1]):
        if (candidates := _MOVE.unpack(take(_MOVE.size))[2]) > _MOST_CANDIDATES:
            raise DamageError
        take(candidates * _VISIT_BYTES)


def _parse(data: bytes) -> _Record:
    """From a whole header and as many moves as follow it."""
    start, _, result, opponent = _HEADER.unpack_from(data)
    moves, visits, at = [], [], _HEADER.size
    while at + _MOVE.size <= len(data):
        moves.append(move := _MOVE.unpack_from(data, at))
        at += _MOVE.size + move[2] * _VISIT_BYTES
        visits.append(data[at - move[2] * _VISIT_BYTES : at])
    joined = b"".join(visits)
    pairs = np.frombuffer(joined, "<u2", len(joined) // _VISIT_BYTES * 2).reshape(-1, 2)
    return _Record(
        start,
        result,
        _ENGINE_COLOURS[opponent & 3],
        np.array(moves, np.int64).reshape(-1, 3),
        pairs,
    )


def _could_begin(data: bytes) -> bool:
    if len(data) < _HEADER.size:
        return True
    record = _parse(data)
    codes = np.append(record.moves[:, 0], record.visits[:, 0])
    return bool(start_sfen(record.start) and IS_MOVE[codes].all())


def _examine(data: bytes, place: str, scale: float) -> Findings:
    record = _parse(data)
    if not (sfen := start_sfen(record.start)):
        yield Fault(place, NO_POSITION)
    elif record.result & 3 == 3 or record.result >= 2 * _MOVE_LIMIT:
        yield Fault(place, f"{record.result} is no result")
    else:
        claim = "move_limit" if record.result == _MOVE_LIMIT else CLAIMS[record.result & 3]
        codes, targets = record.moves[:, 0].tolist(), _targets(record, scale)
        yield from _unvisited(record, targets, place)
        side = EngineSide("", record.engine_colour) if record.engine_colour else None
        for found in from_kifu(Kifu(0, sfen, codes, [0] * len(codes), claim=claim), targets, place):
            if isinstance(found, Fault):
                yield found
            else:
                yield found._replace(engine=side).with_exact_scores(record.moves[:, 1], scale)


def _targets(record: _Record, scale: float) -> Targets:
    _, scores, candidates = record.moves.T
    # A move that had no search is written with no candidates and a score of 0.
    values = game_values(np.where((candidates == 0) & (scores == 0), np.nan, scores), scale)
    return visit_targets(
        values, candidates, record.visits[:, 0], record.visits[:, 1].astype(np.int64)
    )


def _unvisited(record: _Record, targets: Targets, place: str) -> Iterator[Fault]:
    for ply in np.flatnonzero((record.moves[:, 2] > 0) & ~targets.full_search).tolist():
        yield MinorFault(place, f"the visits of move {ply + 1} are all zero; it is not trained on")


HCPE3 = GameFormat(_consume, _could_begin, _examine)
