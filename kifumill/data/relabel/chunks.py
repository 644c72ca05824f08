"""Reads PSV, hcpe and hcpe3 a chunk at a time, and checks every position by the rules.

All three formats are made of 16-bit words, so a chunk is an array of those. Only sound positions
become roots, and nothing else in a file ever reaches the search or the network.
"""

from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from generator.labelling.blocks import LONGEST_HISTORY, Roots, without_history
from kifumill.data.relabel import decoding
from kifumill.data.relabel.decoding import HEADER_WORDS, SOUND, Words
from kifumill_core.formats.teacher.huffman import (
    HCP,
    PACKED_SFEN,
    POSITION_BYTES,
    decode_positions,
    new_hands,
)
from kifumill_core.formats.teacher.positions import HCPE, PSV, from_yaneuraou
from kifumill_core.formats.text.pieces import FULL_SET
from kifumill_core.shogi.board import BOARD

_READ_BYTES = 1 << 20
_DRAW = 4  # dlshogi's tools know no draw without a cause, so it is written as a repetition
_CAUSES = {
    decoding.UNREADABLE: "its bytes are no position",
    decoding.IMPOSSIBLE: "its position breaks the rules",
    decoding.ILLEGAL_MOVE: "the game has an illegal move",
    decoding.TOO_LONG: f"the game has over {LONGEST_HISTORY} moves",
    decoding.NO_RESULT: "its result is not a win, a loss or a draw",
}


class Chunk(NamedTuple):
    """Whole records of a file, and their n sound positions. In hcpe3 a record is a game."""

    words: Words
    records: int
    faults: list[tuple[int, str]]
    """The index of each bad record, and what is wrong with it."""
    roots: Roots
    score_places: NDArray[np.int64]
    """(n,): where in `words` each position's score is."""
    headers: Words
    """(games, HEADER_WORDS): the sound records as hcpe3 games. Empty unless asked for."""
    moves: Words
    """(n,): the Apery code of each position's move, which may be illegal. As for `headers`."""
    handicaps: int = 0
    """Sound records that `without_handicaps` took out of the four fields above."""


class Remainder(NamedTuple):
    """What ends a file without being a whole record."""

    size: int
    """In bytes."""
    truncated: bool
    """If not, the file is damaged, and nothing marks where its next record starts."""


Reader = Callable[[BufferedReader, int | None, int, bool], Iterator[Chunk | Remainder]]
"""Takes a stream, the most bytes to read, a chunk's positions, and whether games are asked for."""


def _faults(verdicts: NDArray[np.uint8]) -> list[tuple[int, str]]:
    return [(index, _CAUSES[verdicts[index]]) for index in np.flatnonzero(verdicts).tolist()]


def _read_positions(
    layout: np.dtype[Any], stream: BufferedReader, most: int | None, size: int, as_games: bool
) -> Iterator[Chunk | Remainder]:
    wanted = size * layout.itemsize
    while most != 0:
        data = np.empty(wanted if most is None else min(wanted, most), np.uint8)
        if not (got := stream.readinto(data.data)):
            return
        most = None if most is None else most - got
        if whole := got - got % layout.itemsize:
            yield _position_chunk(data[:whole].view(layout), as_games)
        if whole < got:
            yield Remainder(got - whole, truncated=True)


def _position_chunk(records: NDArray[Any], as_games: bool) -> Chunk:
    is_psv, count = records.dtype == PSV, len(records)
    rows, codec = records.view(np.uint8).reshape(count, -1), PACKED_SFEN if is_psv else HCP
    verdicts, boards = np.zeros(count, np.uint8), np.empty(count, BOARD)
    if as_games:
        results = _hcpe3_results(records, is_psv)
        verdicts[results == 0] = decoding.NO_RESULT
    decoding.decode_records(codec, rows, new_hands(), verdicts, boards)
    sound = np.flatnonzero(verdicts == SOUND)
    headers = np.zeros((len(sound) * as_games, HEADER_WORDS), np.uint16)
    moves = np.zeros(0, np.uint16)
    if as_games:
        decoding.write_hcp(codec, HCP, rows, sound, new_hands(), headers.view(np.uint8))
        headers[:, -2], headers[:, -1] = 1, results[sound]
        moves = from_yaneuraou(records["move"][sound]) if is_psv else records["move"][sound]
    places = (sound * records.itemsize + POSITION_BYTES) // 2
    roots = without_history(boards[: len(sound)])
    return Chunk(records.view(np.uint16), count, _faults(verdicts), roots, places, headers, moves)


def _hcpe3_results(records: NDArray[Any], is_psv: bool) -> NDArray[Any]:
    """1 where Black won, 2 where White did, _DRAW, or 0 for a result that is none of them."""
    result = records["result"]
    if is_psv:
        white_moves = records["position"][:, 0].astype(np.int64) & 1
        cases = [result == 0, result == 1, result == -1]
        return np.select(cases, [_DRAW, 1 + white_moves, 2 - white_moves], 0)
    # dlshogi's hcpe2 has the same size, and keeps hcpe3's flags in the result's upper bits.
    return np.where(result < 32, np.array([_DRAW, 1, 2, 0])[result & 3], 0)


def _read_games(
    stream: BufferedReader, most: int | None, size: int, as_games: bool
) -> Iterator[Chunk | Remainder]:
    pending, ended = np.zeros(0, np.uint8), False
    while len(pending) or not ended:
        words = pending[: len(pending) & ~1].view(np.uint16)
        games, plies, length, broken = decoding.measure_games(words, size)
        if games + plies < size and not (ended or broken):
            more = np.frombuffer(stream.read(max(_READ_BYTES, len(pending))), np.uint8)
            pending, ended = np.concatenate([pending, more]), not len(more)
        elif games:
            yield _game_chunk(words[:length].copy(), games, plies)
            pending = pending[2 * length :]
        elif len(pending):
            rest = sum(map(len, iter(partial(stream.read, _READ_BYTES), b"")))
            yield Remainder(len(pending) + rest, truncated=not broken)
            return


def _game_chunk(words: Words, games: int, plies: int) -> Chunk:
    roots = Roots(
        np.empty(plies, BOARD),
        np.empty(plies, BOARD),
        np.empty(plies, np.uint16),
        np.empty(plies, np.int32),
        np.empty(plies, np.int32),
    )
    verdicts, places = np.zeros(games, np.uint8), np.empty(plies, np.int64)
    headers = np.empty((games, HEADER_WORDS), np.uint16)
    hands = new_hands()
    sound = decoding.replay_games(
        HCP, words, words.view(np.uint8), hands, verdicts, headers, roots, places
    )
    roots, headers = roots.part(slice(sound)), headers[verdicts == SOUND]
    return Chunk(
        words, games, _faults(verdicts), roots, places[:sound], headers, roots.codes[:sound]
    )


def without_handicaps(chunk: Chunk) -> Chunk:
    """For a chunk that was read as games. dlshogi's loader aborts on a game that lacks pieces."""
    starts = decode_positions(HCP, chunk.headers.view(np.uint8)[:, :POSITION_BYTES])
    pieces = np.count_nonzero(starts.boards, axis=1) + starts.hands.sum(axis=(1, 2))
    if (even := pieces == sum(FULL_SET) + 2).all():
        return chunk
    kept = np.repeat(even, chunk.headers[:, -2])
    boards, beginnings, codes, firsts, plies = chunk.roots
    return chunk._replace(
        roots=Roots(boards[kept], beginnings[kept], codes, firsts[kept], plies[kept]),
        score_places=chunk.score_places[kept],
        headers=chunk.headers[even],
        moves=chunk.moves[kept],
        handicaps=int(np.count_nonzero(~even)),
    )


class Format(NamedTuple):
    """One of the formats that can be relabelled."""

    record_bytes: int
    """0 if its records differ in size."""
    read: Reader


_PSV = Format(PSV.itemsize, partial(_read_positions, PSV))
FORMATS = {
    ".psv": _PSV,
    ".bin": _PSV,
    ".hcpe": Format(HCPE.itemsize, partial(_read_positions, HCPE)),
    ".hcpe3": Format(0, _read_games),
}
