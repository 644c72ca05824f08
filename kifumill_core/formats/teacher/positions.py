"""Teacher positions, as the field calls them: hcpe and PSV.

A file is a row of fixed-size records, each a position with a move, a score and a result. Scores
are for the side to move. hcpe's result names the winner, and PSV's is for the side to move.

A dual-label PSV has a second score in place of each move. Its records are read as having no move.
"""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import (
    NO_POSITION,
    NO_SKIP,
    BinaryFindings,
    MinorFault,
    Skip,
    Truncation,
    Unread,
    result_code,
)
from kifumill_core.formats.scores import (
    CERTAIN,
    PSV_SCALE,
    SCALE,
    exact_scores,
    game_scores,
    to_scores,
    to_values,
    yaneuraou_mates,
)
from kifumill_core.formats.teacher.huffman import (
    HCP,
    PACKED_SFEN,
    Codec,
    Decoded,
    decode_positions,
    encode_positions,
)
from kifumill_core.formats.teacher.screening import ILLEGAL, MATES, PLAYS_ON, UNREADABLE, judge
from kifumill_core.formats.text.kifu import Fault, Kifu, replay
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import MAX_GAMES
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.records.values import exact_of
from kifumill_core.shogi.board import NO_MOVE
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import GOLD, PAWN
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

_COMMON = [("position", "u1", 32), ("score", "<i2"), ("move", "<u2")]
HCPE = np.dtype([*_COMMON, ("result", "u1"), ("padding", "u1")])
PSV = np.dtype([*_COMMON, ("ply", "<u2"), ("result", "i1"), ("padding", "u1")])

MALFORMED_MOVE = np.uint16(1 << 15)
DUAL_LABEL = "the file has second scores in place of moves, so only its first scores are read"
_NO_WINNER_CODE = 3
_YANEURAOU_DROP, _YANEURAOU_PROMOTES = 1 << 14, 1 << 15
_NOT_MOVES = (129, 258, 387)  # what engines write for a pass, a resignation and a declaration
_FEW = 10  # so many faults prove nothing about a whole file

Records = NDArray[Any]
"""An array of `HCPE` or `PSV`."""


class _Columns(NamedTuple):
    """n records of either format, in our terms."""

    positions: Decoded
    moves: NDArray[np.uint16]
    winners: NDArray[np.uint8]
    """As in `SinglePositions`, or `_NO_WINNER_CODE`."""


def write_hcp(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    """The bare positions of the plies that are for training. `start` is the game's own start."""
    return encode_positions(HCP, start, game.move_codes)[game.full_search].tobytes()


def write_hcpe(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    """A record for each ply that is for training. `start` is the game's own start."""
    records = _records(HCPE, HCP, game, start, scale)
    records["move"], records["result"] = game.move_codes[game.full_search], result_code(game)
    return records.tobytes()


def write_psv(game: Game, start: Setup, scale: float = PSV_SCALE) -> bytes:
    """As `write_hcpe`, with YaneuraOu's mates, and move numbers that count on from the start's."""
    records = _records(PSV, PACKED_SFEN, game, start, scale)
    plies = np.flatnonzero(game.full_search)
    if (mates := np.abs(scores := records["score"]) == CERTAIN).any():
        scores[mates] = np.sign(scores[mates]) * yaneuraou_mates(game)[plies[mates]]
    records["move"] = to_yaneuraou(game.move_codes[plies])
    records["ply"] = np.minimum(plies + start.move_number, np.iinfo(np.uint16).max)
    if game.winner is not None:
        records["result"] = np.where((start.turn + plies) % 2 == result_code(game) - 1, 1, -1)
    return records.tobytes()


def _records(
    layout: np.dtype[Any], codec: Codec, game: Game, start: Setup, scale: float
) -> Records:
    values = game.search_values[game.full_search]
    if (exact := exact_of(game.extra_columns, len(game))) is not None:
        exact = exact[game.full_search]
    records = np.zeros(len(values), layout)
    records["position"] = encode_positions(codec, start, game.move_codes)[game.full_search]
    records["score"] = (game_scores if len(values) > 1 else to_scores)(values, scale, exact)
    return records


def to_yaneuraou(codes: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Apery move codes in the form that PSV has."""
    plain, promoting = codes & (PROMOTES - 1), codes >= PROMOTES
    on_board = np.where(promoting, plain | _YANEURAOU_PROMOTES, plain)
    return np.where(plain >> 7 > DROP, (plain - (DROP << 7)) | _YANEURAOU_DROP, on_board)


def from_yaneuraou(codes: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """PSV's move codes in Apery's form. One that has no such form becomes `MALFORMED_MOVE`."""
    plain, flags = codes & (_YANEURAOU_DROP - 1), codes >> 14
    origin = plain >> 7
    on_board, drops = origin <= DROP, (flags == 1) & (origin >= PAWN) & (origin <= GOLD)
    return np.select(
        [on_board & (flags == 0), on_board & (flags == 2), drops],
        [plain, plain | PROMOTES, plain + (DROP << 7)],
        MALFORMED_MOVE,
    )


def read_hcpe(file: BinaryIO, scale: float = SCALE, skip: Skip = NO_SKIP) -> BinaryFindings:
    """The legal records in bulk, and the faults. Raises KifumillError for another format."""
    return _read(file, HCPE, _hcpe_columns, scale, skip)


def read_psv(file: BinaryIO, scale: float = PSV_SCALE, skip: Skip = NO_SKIP) -> BinaryFindings:
    """As `read_hcpe`. Each position keeps its move number."""
    return _read(file, PSV, _psv_columns, scale, skip)


def holds_moves(sample: Records) -> bool:
    """Whether most of the records that have a position also have a legal move in it."""
    positions, moves, _ = (_hcpe_columns if sample.dtype == HCPE else _psv_columns)(sample)
    possible = judge(positions, np.zeros_like(moves)).verdicts > ILLEGAL
    legal = np.isin(judge(positions, moves).verdicts, (PLAYS_ON, MATES))
    return bool(2 * legal.sum() > possible.sum())


def is_dual_label(sample: Records) -> bool:
    """Whether the first records of a PSV file have second scores where their moves should be.

    Moves in an older encoding are illegal too, but do not rise and fall with the scores.
    """
    if sample.dtype != PSV or len(sample) <= _FEW:
        return False
    first, second = (sample[name].view("<i2").clip(-2000, 2000) for name in ("score", "move"))
    if not (np.ptp(first) and np.ptp(second) and np.corrcoef(first, second)[0, 1] > 0.5):
        return False
    moveless = judge(_psv_columns(sample).positions, np.zeros(len(sample), np.uint16)).verdicts
    return 2 * int(np.count_nonzero(moveless > ILLEGAL)) > len(sample) and not holds_moves(sample)


def without_moves(records: Records) -> Records:
    """A copy in which no record has a move."""
    copy = records.copy()
    copy["move"] = NO_MOVE
    return copy


class LegalRecords(NamedTuple):
    """n records of either format, in real coordinates."""

    squares: NDArray[np.uint8]  # (n, 81), as in a `Setup`
    hands: NDArray[np.uint8]  # (n, 2, 7): Black's, then White's
    turns: NDArray[np.uint8]
    moves: NDArray[np.uint16]  # Apery codes, or 0 for none
    values: NDArray[np.float32]  # for the side to move, or NaN
    winners: NDArray[np.uint8]  # 0 for a draw, 1 for Black and 2 for White


def legal_records(chunk: Records, scale: float) -> LegalRecords:
    """Those records that an import would keep, with the values and results that it would give."""
    positions, moves, winners = (_hcpe_columns if chunk.dtype == HCPE else _psv_columns)(chunk)
    moves[np.isin(moves, _NOT_MOVES)] = NO_MOVE
    verdicts, follows = judge(positions, moves)
    sound = (verdicts > ILLEGAL) & (winners != _NO_WINNER_CODE)
    winners = np.where(verdicts == MATES, 1 + positions.turns, winners).astype(np.uint8)
    columns = *positions[1:], moves, _values(chunk["score"], follows, scale), winners
    return LegalRecords(*(column[sound] for column in columns))


def _hcpe_columns(chunk: Records) -> _Columns:
    # dlshogi's hcpe2 has the same size, and keeps hcpe3's flags in the result's upper bits.
    winners = np.where(chunk["result"] < 32, chunk["result"] & 3, _NO_WINNER_CODE)
    return _Columns(decode_positions(HCP, chunk["position"]), chunk["move"].copy(), winners)


def _psv_columns(chunk: Records) -> _Columns:
    move_numbers, result = np.maximum(chunk["ply"], 1).tolist(), chunk["result"]
    positions = decode_positions(PACKED_SFEN, chunk["position"], move_numbers)
    side = positions.turns.astype(np.int64)
    winners = np.select(
        [result == 0, result == 1, result == -1], [0, 1 + side, 2 - side], _NO_WINNER_CODE
    )
    return _Columns(positions, from_yaneuraou(chunk["move"]), winners)


def _read(
    file: BinaryIO,
    layout: np.dtype[Any],
    columns_of: Callable[[Records], _Columns],
    scale: float,
    skip: Skip,
) -> BinaryFindings:
    first, skipped = 1, max(skip.records, skip.size // layout.itemsize)
    dual_label = False
    for chunk, rest in _chunks(file, layout):
        if first == 1 and (dual_label := is_dual_label(chunk)):
            yield MinorFault("record 1", DUAL_LABEL)
        chunk = without_moves(chunk) if dual_label else chunk
        start = max(0, skipped + 1 - first)
        if start < len(chunk):
            yield from _findings(chunk[start:], columns_of(chunk[start:]), first + start, scale)
        first += len(chunk)
        if rest:
            yield Truncation(
                f"record {first}", f"the file is truncated, {rest} bytes into this record"
            )


def _chunks(file: BinaryIO, layout: np.dtype[Any]) -> Iterator[tuple[Records, int]]:
    """At most a game batch's worth of records at a time. The last come with the bytes left over.

    Chunks part between two scores that are not 0, so that `_values` sees a scoreless game whole.
    """
    data, size = b"", MAX_GAMES * layout.itemsize
    while len(data := data + file.read(size - len(data))) == size:
        chunk = np.frombuffer(data, layout)
        scored = chunk["score"] != 0
        places = np.flatnonzero(scored[:-1] & scored[1:])
        end = places[-1] + 1 if len(places) else len(chunk)
        yield chunk[:end], 0
        data = data[end * layout.itemsize :]
    count, rest = divmod(len(data), layout.itemsize)
    yield np.frombuffer(data, layout, count), rest


def _findings(chunk: Records, columns: _Columns, first: int, scale: float) -> BinaryFindings:
    positions, moves, winners = columns
    moves[np.isin(moves, _NOT_MOVES)] = NO_MOVE
    verdicts, follows = judge(positions, moves)
    sound = (verdicts > ILLEGAL) & (winners != _NO_WINNER_CODE)
    kept = np.flatnonzero(sound)
    faults = len(chunk) - len(kept)
    for start, end in _unreadable_runs(verdicts):
        sound[start:end] = True  # named once, and not record by record
        yield Unread(first + start, (first + start - 1) * chunk.itemsize, chunk[start:end].nbytes)
    for index in np.flatnonzero(~sound).tolist():
        yield Fault(f"record {first + index}", _cause(chunk, columns, index))
    # In a file of another format, the few records that pass do so by chance.
    if first == 1 and faults > max(len(chunk) // 2, _FEW):
        raise KifumillError(
            f"{faults} of the first {len(chunk)} records are illegal or unreadable, so none"
            " is imported: check the extension, and that the moves are not in an older encoding"
        )
    if len(kept):
        mates = verdicts == MATES
        yield SinglePositions(
            kept + first,
            [positions.sfens[index] for index in kept.tolist()] if faults else positions.sfens,
            moves[kept],
            _values(chunk["score"], follows, scale)[kept],
            np.where(mates, 1 + positions.turns, winners).astype(np.uint8)[kept],
            mates[kept],
            exact_scores(chunk["score"][kept], scale),
        )


def _unreadable_runs(verdicts: NDArray[np.uint8]) -> list[list[int]]:
    """The starts and ends of long stretches that hold no position, as damage leaves them."""
    edges = np.flatnonzero(np.diff(verdicts == UNREADABLE, prepend=False, append=False))
    runs = edges.reshape(-1, 2)
    return runs[runs[:, 1] - runs[:, 0] > _FEW].tolist()


def _values(
    scores: NDArray[np.int16], follows: NDArray[np.bool_], scale: float
) -> NDArray[np.float32]:
    """NaN throughout a game whose scores are all 0. Records that lead to each other are a game.

    A lone 0 among other scores, as in a shuffled file, is a level position.
    """
    values, games = to_values(scores, scale), np.cumsum(~follows)
    scoreless = (np.bincount(games, scores != 0) == 0) & (np.bincount(games) > 1)
    values[scoreless[games] | ~scores.any()] = np.nan
    return values


def _cause(chunk: Records, columns: _Columns, index: int) -> str:
    sfen, move = columns.positions.sfens[index], int(columns.moves[index])
    if not sfen:
        return NO_POSITION
    if columns.winners[index] == _NO_WINNER_CODE:
        return f"{chunk['result'][index]} is no result"
    if move & MALFORMED_MOVE:
        return f"move {chunk['move'][index]:#06x} is illegal"
    _, fault = replay(Kifu(0, sfen, [move] if move else [], [0]))
    return fault.cause if fault else "the side to move is already mated"
