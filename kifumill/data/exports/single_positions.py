"""Exports a batch of games of one move, as imported teacher positions are, with no `Game` for each.

Such games fall into a few kinds. Those of one kind pass the same filters, get the same remarks, and
have records that differ only in the position and what was said of it. So one game of each kind is
exported in the usual way, and its record is the pattern for the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import CERTAIN, Scores, to_scores
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.formats.teacher.game_files import HEADER
from kifumill_core.formats.teacher.hcpe3 import HCPE3_FORMAT, join_games
from kifumill_core.formats.teacher.huffman import HCP, encode_boards
from kifumill_core.formats.teacher.records import PositionFormat
from kifumill_core.records.game import Game
from kifumill_core.records.game_columns import ENDINGS, GameColumns
from kifumill_core.records.start_boards import have_handicap
from kifumill_core.records.values import LEAST_MATE, MATE
from kifumill_core.shogi.packing import Boards, unpack_setup
from kifumill_core.shogi.sfen import Setup

ExportGame = Callable[[Game, Setup, int], bytes]
"""Takes a game, its start, and how many games it stands for. Gives its record, or nothing."""


class _Positions(NamedTuple):
    """A batch of n games of one move."""

    batch: GameColumns
    boards: Boards
    """(n,), as are the next two."""
    move_numbers: NDArray[np.int64]
    kept: NDArray[np.bool_]
    """Whether the game is written."""


def can_export_in_bulk(batch: GameColumns, known: TeacherFormat) -> bool:
    """Whether `export_in_bulk` takes this batch and this format."""
    is_written = isinstance(known, PositionFormat) or known is HCPE3_FORMAT
    return is_written and len(batch.table) > 1 and bool((batch.table["plies"] == 1).all())


def export_in_bulk(
    batch: GameColumns,
    boards: Boards,
    move_numbers: NDArray[np.int64],
    known: TeacherFormat,
    scale: float,
    export_game: ExportGame,
) -> bytes:
    """The records that `export_game` would give for the games one by one.

    `boards` and `move_numbers` are those of their starts.
    """
    _, firsts, kinds, counts = np.unique(
        _kinds(batch, boards), return_index=True, return_inverse=True, return_counts=True
    )
    layout = known.layout if isinstance(known, PositionFormat) else HEADER
    patterns = np.zeros((len(firsts), layout.itemsize), np.uint8)
    is_kept = np.zeros(len(firsts), np.bool_)
    order = firsts.argsort()  # that of the games, so that the remarks come in it too
    for kind, game in zip(order, batch.games(firsts[order].tolist()), strict=True):
        start = unpack_setup(boards[firsts[kind]].tobytes(), int(move_numbers[firsts[kind]]))
        if record := export_game(game, start, int(counts[kind])):
            patterns[kind], is_kept[kind] = np.frombuffer(record, np.uint8, layout.itemsize), True
    positions = _Positions(batch, boards, move_numbers, is_kept[kinds])
    records = patterns.take(kinds, axis=0).view(layout)[:, 0]
    if isinstance(known, PositionFormat):
        return _as_records(positions, records, known, scale)
    return _as_hcpe3(positions, records, scale)


def _kinds(batch: GameColumns, boards: Boards) -> NDArray[np.int64]:
    """(n,): a number that games share if nothing but their positions, moves and values differ."""
    table = batch.table
    traits = [
        *(table[name] for name in ("worker", "settings", "ending", "winner", "has_result")),
        np.unique(batch.models, return_inverse=True)[1],
        batch.full_search,
        batch.move_codes == 0,
        np.isnan(batch.search_values),
        boards["turn"],
        have_handicap(boards),
    ]
    return np.ravel_multi_index(traits, [int(trait.max()) + 1 for trait in traits])


def _as_records(
    positions: _Positions, records: NDArray[Any], known: PositionFormat, scale: float
) -> bytes:
    """`records` has the pattern for each game."""
    batch, boards, move_numbers, kept = positions
    records["position"] = encode_boards(known.codec, boards, kept)
    if known.has("score"):
        scores = to_scores(batch.search_values, scale, batch.exact_scores)
        records["score"] = _with_mate_plies(scores, batch) if known.counts_mate_plies else scores
    if known.has("move"):
        records["move"] = known.encode_moves(batch.move_codes)
    if known.has("ply"):
        records["ply"] = np.minimum(move_numbers, np.iinfo(known.layout["ply"]).max)
    return known.rows(records)[kept].tobytes()


def _with_mate_plies(scores: Scores, batch: GameColumns) -> Scores:
    """As `yaneuraou_mates` counts them."""
    mates_at_once = (batch.table["ending"] == ENDINGS.index("mate")) & (scores > 0)
    mates = MATE - mates_at_once
    if batch.exact_scores is not None:
        exact = np.abs(batch.exact_scores)
        mates = np.where((exact >= LEAST_MATE) & (exact <= MATE), exact, mates)
    return np.where(np.abs(scores) == CERTAIN, np.sign(scores) * mates, scores).astype(np.int16)


def _as_hcpe3(positions: _Positions, headers: NDArray[Any], scale: float) -> bytes:
    """`headers` has the pattern for each game."""
    batch, boards, _, kept = positions
    headers["start"] = encode_boards(HCP, boards, kept)
    scores = to_scores(batch.search_values, scale, batch.exact_scores)
    scores[(scores == 0) & ~np.isnan(batch.search_values)] = 1  # as `game_scores` writes it
    moves = np.column_stack([batch.move_codes, scores.view(np.uint16), batch.policy_lengths])
    visits = np.column_stack([batch.policy_codes, batch.policy_weights])
    if not kept.all():
        headers, moves, visits = headers[kept], moves[kept], visits[kept.repeat(moves[:, 2])]
    return join_games(headers, moves, visits).tobytes()
