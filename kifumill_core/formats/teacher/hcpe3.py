"""hcpe3: dlshogi's games, each a header, then for every move its score and its visit counts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import CLAIMS, NO_POSITION, Findings, MinorFault, result_code
from kifumill_core.formats.scores import SCALE, game_scores, game_values
from kifumill_core.formats.teacher.game_files import (
    HEADER,
    GameBlock,
    GameFormat,
    Offsets,
    is_blank,
    start_sfen,
    u16_at,
    walk_games,
)
from kifumill_core.formats.teacher.huffman import HCP, POSITION_BYTES, Bytes, encode_positions
from kifumill_core.formats.teacher.screening import IS_MOVE
from kifumill_core.formats.text.kifu import Fault, Kifu
from kifumill_core.formats.text.kifu_import import from_kifu, visit_targets
from kifumill_core.jit import kernel, signed
from kifumill_core.records.engine_side import EngineSide, engine_side
from kifumill_core.records.game import Game
from kifumill_core.shogi.results import Colour
from kifumill_core.shogi.sfen import Setup

Words = NDArray[np.uint16]

REPETITION, DECLARATION, MOVE_LIMIT = 0x04, 0x08, 0x10
RESULT_BYTES = np.array([REPETITION, 1, 2, 3], np.uint8)
"""By winner: a draw, Black, White, and no result. dlshogi's tools know no draw without a cause."""
_HEADER_BYTES, _MOVE_BYTES, _VISIT_BYTES = HEADER.itemsize, 6, 4
MOST_CANDIDATES = 593
LONGEST_GAME = 512  # that dlshogi's tools have room for
_ENGINE_COLOURS: tuple[Colour | None, ...] = (None, "black", "white", None)
"""By the opponent byte's two lowest bits. Some programs use the others for other things."""


def join_games(headers: NDArray[Any], moves: Words, visits: Words) -> Words:
    """The records of n games, from their (n,) `HEADER`s and the rows of all their moves and visits.

    A row of `moves` is a move's code, its score and its number of rows in `visits`. One of those
    is a candidate's code and its count.
    """
    out = np.empty(headers.nbytes // 2 + moves.size + visits.size, np.uint16)
    _join(headers.view(np.uint16), moves.ravel(), visits.ravel(), out)
    return out


@kernel
def _join(headers: Words, moves: Words, visits: Words, out: Words) -> None:
    at = move = visit = 0
    for header in range(0, len(headers), _HEADER_BYTES // 2):
        for word in range(header, header + _HEADER_BYTES // 2):
            out[at], at = headers[word], at + 1
        for _ in range(headers[header + POSITION_BYTES // 2]):
            out[at], out[at + 1], out[at + 2] = moves[move], moves[move + 1], moves[move + 2]
            words, at, move = 2 * signed(moves[move + 2]), at + 3, move + 3
            for _word in range(words):
                out[at], at, visit = visits[visit], at + 1, visit + 1


def write_hcpe3(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    """One record, or for a game that is too long for dlshogi several, each with the result.

    `start` is the game's own start. Scores are for the side to move.
    """
    firsts = range(0, len(game), LONGEST_GAME)
    positions = encode_positions(HCP, start, game.move_codes[: firsts[-1] + 1])
    side, exact = engine_side(game), game.exact_scores
    opponent = _ENGINE_COLOURS.index(side.colour if side else None)
    headers, moves = np.zeros(len(firsts), HEADER), np.zeros((len(game), 3), np.uint16)
    for index, first in enumerate(firsts):
        part = slice(first, first + LONGEST_GAME)
        headers[index] = positions[first], len(moves[part]), result_byte(game), opponent
        own = None if exact is None else exact[part]
        moves[part, 1] = game_scores(game.search_values[part], scale, own)
    candidates = np.diff(game.policy_offsets)
    moves[:, 0], moves[:, 2] = game.move_codes, candidates * game.full_search
    # The weights are 16-bit and sum to at most 65,535, so they serve as visit counts unchanged.
    visits = np.column_stack([game.policy_codes, game.policy_weights]).astype(np.uint16)
    return join_games(headers, moves, visits[game.full_search.repeat(candidates)]).tobytes()


def result_byte(game: Game) -> int:
    """One of the six that dlshogi's tools know."""
    if game.winner is None:
        return MOVE_LIMIT if game.ending == "move_limit" else REPETITION
    return result_code(game) | (DECLARATION if game.ending == "declaration" else 0)


def is_result(result: Any) -> Any:
    """Whether a header's result byte, or each of an array of them, is a win, a loss or a draw."""
    return (result & 3 != 3) & (result < 2 * MOVE_LIMIT)


@kernel
def _walk(data: Bytes, enough: int, ends: Offsets, places: Offsets) -> tuple[int, int, bool]:
    games = moves = at = 0
    while games + moves < enough and at + _HEADER_BYTES <= len(data):
        if is_blank(data, at, _HEADER_BYTES):
            return games, moves, True
        plies, at = u16_at(data, at + POSITION_BYTES), at + _HEADER_BYTES
        for _ in range(plies):
            if at + _MOVE_BYTES > len(data):
                return games, moves, False
            candidates = u16_at(data, at + 4)
            if candidates > MOST_CANDIDATES:
                return games, moves, True
            places[moves], moves = at, moves + 1
            at += _MOVE_BYTES + candidates * _VISIT_BYTES
        if at <= len(data):
            ends[games, 0], ends[games, 1], games = at, moves, games + 1
    return games, moves, False


def _headers(block: GameBlock) -> NDArray[Any]:
    return block.data[block.bounds[:-1, None] + np.arange(_HEADER_BYTES)].view(HEADER)[:, 0]


def _visits(block: GameBlock) -> tuple[Words, Words]:
    words = block.data.view(np.uint16)
    is_visit = np.ones(len(words), np.bool_)
    is_visit[block.bounds[:-1, None] // 2 + np.arange(_HEADER_BYTES // 2)] = False
    is_visit[block.places[:, None] // 2 + np.arange(_MOVE_BYTES // 2)] = False
    return words[block.places // 2 + 2], words[is_visit].reshape(-1, 2)


def _moves_and_visits(data: bytes) -> tuple[Words, Words]:
    """As `join_games` takes them, from one game. It may be cut short after its header."""
    _, places, _ = walk_games(_walk, np.frombuffer(data, np.uint8))
    words = np.frombuffer(data, np.uint16, len(data) // 2)
    in_moves = places[:, None] // 2 + np.arange(3)
    moves = words[in_moves]
    rest = np.delete(words, in_moves)[_HEADER_BYTES // 2 :]
    return moves, rest[: 2 * min(int(moves[:, 2].sum()), len(rest) // 2)].reshape(-1, 2)


def _could_begin(data: bytes) -> bool:
    if len(data) < _HEADER_BYTES:
        return True
    moves, visits = _moves_and_visits(data)
    return bool(start_sfen(data) and IS_MOVE[np.append(moves[:, 0], visits[:, 0])].all())


def _examine(data: bytes, place: str, scale: float) -> Findings:
    result, opponent = data[_HEADER_BYTES - 2 : _HEADER_BYTES]
    if not (sfen := start_sfen(data)):
        yield Fault(place, NO_POSITION)
        return
    if not is_result(result):
        yield Fault(place, f"{result} is no result")
        return
    moves, visits = _moves_and_visits(data)
    codes, scores, candidates = moves[:, 0].tolist(), moves[:, 1].astype(np.int16), moves[:, 2]
    # A move that had no search is written with no candidates and a score of 0.
    values = game_values(np.where((candidates == 0) & (scores == 0), np.nan, scores), scale)
    counts = visits[:, 1].astype(np.int64)
    targets = visit_targets(values, candidates.astype(np.int64), visits[:, 0], counts)
    for ply in np.flatnonzero((candidates > 0) & ~targets.full_search).tolist():
        yield MinorFault(place, f"the visits of move {ply + 1} are all zero; it is not trained on")
    claim = "move_limit" if result == MOVE_LIMIT else CLAIMS[result & 3]
    side = EngineSide("", colour) if (colour := _ENGINE_COLOURS[opponent & 3]) else None
    for found in from_kifu(Kifu(0, sfen, codes, [0] * len(codes), claim=claim), targets, place):
        if isinstance(found, Fault):
            yield found
        else:
            yield found._replace(engine=side).with_exact_scores(scores, scale)


HCPE3_FORMAT = GameFormat(
    name="hcpe3",
    extensions=(".hcpe3",),
    is_for_dlshogi=True,
    walk=_walk,
    headers=_headers,
    could_begin=_could_begin,
    examine=_examine,
    write=write_hcpe3,
    visits=_visits,
)
