"""hcpe3: dlshogi's games, each a header, then for every move its score and its visit counts."""

import struct
from collections.abc import Iterator
from itertools import count
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.huffman import HCP, decode_positions, encode_positions
from kifumill_core.formats.imported import Findings, MinorFault, Targets
from kifumill_core.formats.kifu import Fault, Kifu
from kifumill_core.formats.kifu_import import from_kifu
from kifumill_core.formats.scores import SCALE, to_scores, to_values
from kifumill_core.formats.teacher import CLAIMS, NO_POSITION, result_code
from kifumill_core.records.game import POLICY_TOTAL, Game
from kifumill_core.shogi.sfen import Setup

_HEADER = struct.Struct("<32sHBB")  # start, moves, result, opponent
_MOVE = struct.Struct("<HhH")  # move, score, candidates
_VISIT_BYTES = 4  # move, count
_REPETITION, _DECLARATION, _MOVE_LIMIT = 0x04, 0x08, 0x10
_MOST_CANDIDATES = 593
_MOST_PLIES = 512  # that dlshogi's tools have room for


class _Record(NamedTuple):
    start: bytes
    result: int
    moves: NDArray[np.int64]
    """(plies, 3): move, score, candidates."""
    visits: NDArray[np.uint16]
    """(all candidates, 2): move, count."""


def write_hcpe3(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    """A game that is too long for dlshogi becomes several, each with the result."""
    positions = encode_positions(HCP, start, game.move_codes[: _last_part(game) + 1])
    offsets, codes = game.policy_offsets.tolist(), game.move_codes.tolist()
    scores, full_search = to_scores(game.search_values, scale).tolist(), game.full_search.tolist()
    # The weights are 16-bit and sum to at most 65,535, so they serve as visit counts unchanged.
    visits = np.column_stack([game.policy_codes, game.policy_weights]).astype("<u2").tobytes()
    parts = []
    for ply, code in enumerate(codes):
        if ply % _MOST_PLIES == 0:
            plies = min(len(game) - ply, _MOST_PLIES)
            parts.append(_HEADER.pack(positions[ply].tobytes(), plies, _result_byte(game), 0))
        low = offsets[ply]
        high = offsets[ply + 1] if full_search[ply] else low
        parts.append(_MOVE.pack(code, scores[ply], high - low))
        parts.append(visits[low * _VISIT_BYTES : high * _VISIT_BYTES])
    return b"".join(parts)


def _last_part(game: Game) -> int:
    return (len(game) - 1) // _MOST_PLIES * _MOST_PLIES


def _result_byte(game: Game) -> int:
    """One of the six that dlshogi's tools know."""
    if game.winner is None:
        return _MOVE_LIMIT if game.ending == "move_limit" else _REPETITION
    return result_code(game) | (_DECLARATION if game.ending == "declaration" else 0)


def read_hcpe3(file: BinaryIO, scale: float = SCALE) -> Findings:
    for number in count(1):
        place, offset = f"record {number}", file.tell()
        if not (header := file.read(_HEADER.size)):
            return
        try:
            record = _read_record(header, file)
        except EOFError:
            whole = f"the {number - 1:,} whole games before it are kept"
            yield MinorFault(place, f"the file is truncated inside this game; {whole}")
            return
        if record is None:  # nothing marks where the next game starts
            yield Fault(
                place, f"this is not hcpe3, and nothing from byte {offset:,} on can be read"
            )
            return
        yield from _findings(record, place, scale)


def _read_record(header: bytes, file: BinaryIO) -> _Record | None:
    if len(header) < _HEADER.size:
        raise EOFError
    start, plies, result, _ = _HEADER.unpack(header)
    moves, visits = [], []
    for _ in range(plies):
        move = _MOVE.unpack(_read_exactly(file, _MOVE.size))
        if move[2] > _MOST_CANDIDATES:
            return None
        moves.append(move)
        visits.append(_read_exactly(file, move[2] * _VISIT_BYTES))
    pairs = np.frombuffer(b"".join(visits), "<u2").reshape(-1, 2)
    return _Record(start, result, np.array(moves, np.int64).reshape(-1, 3), pairs)


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data


def _findings(record: _Record, place: str, scale: float) -> Findings:
    (sfen,) = decode_positions(HCP, np.frombuffer(record.start, np.uint8)[None]).sfens
    if not sfen:
        yield Fault(place, NO_POSITION)
    elif record.result & 3 == 3 or record.result >= 2 * _MOVE_LIMIT:
        yield Fault(place, f"{record.result} is no result")
    else:
        claim = "move_limit" if record.result == _MOVE_LIMIT else CLAIMS[record.result & 3]
        codes, targets = record.moves[:, 0].tolist(), _targets(record, scale)
        yield from _unvisited(record, targets, place)
        yield from from_kifu(Kifu(0, sfen, codes, [0] * len(codes), claim=claim), targets, place)


def _targets(record: _Record, scale: float) -> Targets:
    _, scores, candidates = record.moves.T
    plies = len(scores)
    owners = np.repeat(np.arange(plies), candidates)
    counts = record.visits[:, 1].astype(np.int64)
    totals = np.bincount(owners, counts, plies).astype(np.int64)
    weights = counts * POLICY_TOTAL // np.maximum(totals, POLICY_TOTAL)[owners]
    kept = weights > 0
    offsets = np.zeros(plies + 1, np.int32)
    offsets[1:] = np.bincount(owners[kept], minlength=plies).cumsum()
    # A move that had no search is written with no candidates and a score of 0.
    values = to_values(np.where((candidates == 0) & (scores == 0), np.nan, scores), scale)
    return Targets(
        values, totals > 0, offsets, record.visits[kept, 0], weights[kept].astype(np.uint16)
    )


def _unvisited(record: _Record, targets: Targets, place: str) -> Iterator[Fault]:
    for ply in np.flatnonzero((record.moves[:, 2] > 0) & ~targets.full_search).tolist():
        yield MinorFault(place, f"the visits of move {ply + 1} are all zero; it is not trained on")
