"""Reads a teacher file a chunk at a time, as roots for the labeller.

Only sound positions become roots, so nothing else in a file ever reaches the search or the network.
"""

from collections.abc import Iterator
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from generator.labelling.blocks import Roots, without_history
from kifumill_core.formats.teacher.base import Remainder, TeacherFormat
from kifumill_core.formats.teacher.game_files import HEADER, GameBlock, GameFormat, at_every_byte
from kifumill_core.formats.teacher.hcpe3 import RESULT_BYTES, Words, is_result
from kifumill_core.formats.teacher.huffman import HCP, Bytes, transcode
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.formats.teacher.screening import NO_RESULT, SOUND, judge_games
from kifumill_core.formats.text.pieces import FULL_SET
from kifumill_core.shogi.packing import Boards

_NO_HEADERS, _NO_MOVES = np.zeros(0, HEADER), np.zeros(0, np.uint16)


class Chunk(NamedTuple):
    """Whole records of a file, and the n positions in them that are to be relabelled."""

    data: Bytes
    verdicts: Bytes
    """For each record, as in `screening`."""
    roots: Roots
    record_indices: NDArray[np.int64]
    """(n,): which of the records each position is, or is in."""
    score_places: NDArray[np.int64]
    """(n,): the byte in `data` at which each position's score begins."""
    headers: NDArray[Any]
    """If the chunk was read as games: an hcpe3 `HEADER` for each record that gave roots."""
    moves: Words
    """If it was read as games, (n,): the Apery code of each root's move, which may be illegal."""
    handicaps: int = 0
    """Sound records that gave no roots, because dlshogi's loader aborts on a handicap in hcpe3."""


def read_chunks(
    known: TeacherFormat, stream: BufferedReader, most: int | None, size: int, as_games: bool
) -> Iterator[Chunk | Remainder]:
    """Chunks of about `size` positions. Of fixed-size records, at most `most` bytes are read.

    `as_games` prepares them to be written as hcpe3, for which a record also needs a valid result.
    """
    if isinstance(known, GameFormat):
        for block in known.blocks(stream, size):
            yield block if isinstance(block, Remainder) else _game_chunk(known, block, as_games)
        return
    assert isinstance(known, PositionFormat)
    wanted = size * known.record_bytes
    while most != 0:
        data = np.empty(wanted if most is None else min(wanted, most), np.uint8)
        if not (got := stream.readinto(data.data)):
            return
        most = None if most is None else most - got
        if whole := got - got % known.record_bytes:
            yield position_chunk(known, data[:whole].view(known.layout), as_games)
        if whole < got:
            yield Remainder(got - whole, truncated=True)


def position_chunk(known: PositionFormat, records: Records, as_games: bool) -> Chunk:
    """Its `data` is a view of `records`."""
    verdicts, boards, _ = known.judge(records)
    headers, moves, kept = _NO_HEADERS, _NO_MOVES, verdicts == SOUND
    if as_games:
        headers = np.zeros(len(records), HEADER)
        headers["start"] = transcode(known.codec, HCP, known.rows(records))
        headers["plies"], headers["result"] = 1, RESULT_BYTES[known.winners(records)]
        kept = _fit_for_hcpe3(headers, boards, verdicts)
        headers, moves = headers[kept], known.moves(records)[kept]
    move_numbers = records["ply"][kept] if known.has("ply") else 1
    roots = without_history(boards if kept.all() else boards[kept], move_numbers)
    indices = np.flatnonzero(kept)
    places = indices * known.record_bytes + known.offset("score")
    handicaps = int(np.count_nonzero(verdicts == SOUND)) - len(places)
    data = records.view(np.uint8)
    return Chunk(data, verdicts, roots, indices, places, headers, moves, handicaps)


def _game_chunk(known: GameFormat, block: GameBlock, as_games: bool) -> Chunk:
    headers, codes = known.headers(block), at_every_byte(block.data, "<u2")[block.places]
    verdicts, starts, boards = judge_games(headers["start"], block.plies, codes)
    kept = _fit_for_hcpe3(headers, starts, verdicts) if as_games else verdicts == SOUND
    plies = np.flatnonzero(kept.repeat(block.plies)).astype(np.int32)
    firsts = (block.plies.cumsum() - block.plies).repeat(block.plies)[plies].astype(np.int32)
    numbers = known.first_move_numbers(block).repeat(block.plies)[plies] + plies - firsts
    roots = Roots(boards.take(plies), boards.take(firsts), codes, firsts, plies - firsts, numbers)
    places, handicaps = block.places[plies] + 2, int((verdicts == SOUND).sum() - kept.sum())
    data, indices = block.data.copy(), np.flatnonzero(kept).repeat(block.plies[kept])
    return Chunk(data, verdicts, roots, indices, places, headers[kept], codes[plies], handicaps)


def _fit_for_hcpe3(headers: NDArray[Any], starts: Boards, verdicts: Bytes) -> NDArray[np.bool_]:
    """Which games are sound and have all the pieces. One without a result gets that verdict."""
    verdicts[(verdicts == SOUND) & ~is_result(headers["result"])] = NO_RESULT
    held = starts["hand"].sum(axis=1) + starts["enemy_hand"].sum(axis=1)
    pieces = np.count_nonzero(starts["squares"], axis=1) + held
    return (verdicts == SOUND) & (pieces == sum(FULL_SET) + 2)
