"""hcpe and PSV: files of fixed-size records, each a position with a move, a score and a result."""

from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.huffman import (
    HCP,
    PACKED_SFEN,
    Codec,
    Decoded,
    decode_positions,
    encode_positions,
)
from kifumill_core.formats.imported import (
    Findings,
    ImportedGame,
    MinorFault,
    Result,
    Targets,
    played_move_targets,
)
from kifumill_core.formats.kifu import Claim, Fault, Kifu
from kifumill_core.formats.kifu_import import from_kifu
from kifumill_core.formats.scores import SCALE, to_scores, to_values
from kifumill_core.formats.screening import screen
from kifumill_core.records.game import Game
from kifumill_core.shogi.notation import DROP, PROMOTES
from kifumill_core.shogi.pieces import GOLD, PAWN
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

_COMMON = [("position", "u1", 32), ("score", "<i2"), ("move", "<u2")]
HCPE = np.dtype([*_COMMON, ("result", "u1"), ("padding", "u1")])
PSV = np.dtype([*_COMMON, ("ply", "<u2"), ("result", "i1"), ("padding", "u1")])

CLAIMS: tuple[Claim, ...] = ("draw", "black", "white")
"""By the result code of hcpe and hcpe3."""
NO_POSITION = "these bytes are no position"
_RESULTS = (Result(), Result(winner="black"), Result(winner="white"))
_NO_CODE = 3
_NO_MOVE = np.uint16(1 << 15)
_YANEURAOU_DROP, _YANEURAOU_PROMOTES = 1 << 14, 1 << 15
_CHUNK = 4096  # records
_FAULTS_ALWAYS_BORNE = 10

Records = NDArray[Any]


def result_code(game: Game) -> int:
    return CLAIMS.index(game.winner or "draw")


def write_hcpe(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    records = _records(HCPE, HCP, game, start, scale)
    records["move"], records["result"] = game.move_codes, result_code(game)
    return records[game.full_search].tobytes()


def write_psv(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    records, plies = _records(PSV, PACKED_SFEN, game, start, scale), np.arange(len(game))
    records["move"] = _to_yaneuraou(game.move_codes)
    records["ply"] = np.minimum(plies + start.move_number, np.iinfo(np.uint16).max)
    if game.winner is not None:
        records["result"] = np.where((start.turn + plies) % 2 == result_code(game) - 1, 1, -1)
    return records[game.full_search].tobytes()


def _records(
    layout: np.dtype[Any], codec: Codec, game: Game, start: Setup, scale: float
) -> Records:
    records = np.zeros(len(game), layout)
    records["position"] = encode_positions(codec, start, game.move_codes)
    records["score"] = to_scores(game.search_values, scale)
    return records


def read_hcpe(file: BinaryIO, scale: float = SCALE) -> Findings:
    return _read(file, HCPE, partial(_hcpe_findings, scale=scale))


def read_psv(file: BinaryIO, scale: float = SCALE) -> Findings:
    return _read(file, PSV, partial(_psv_findings, scale=scale))


def _read(
    file: BinaryIO, layout: np.dtype[Any], examine: Callable[[Records, int], Findings]
) -> Findings:
    first = 1
    while data := file.read(_CHUNK * layout.itemsize):
        count, rest = divmod(len(data), layout.itemsize)
        found = list(examine(np.frombuffer(data, layout, count), first))
        yield from _unless_mostly_faults(found) if first == 1 else found
        first += count
        if rest:
            yield MinorFault(
                f"record {first}", f"the file is truncated, {rest} bytes into this record"
            )
            return


def _unless_mostly_faults(found: list[ImportedGame | Fault]) -> Findings:
    """In a file of another format, the few records that pass do so by chance."""
    faults = [each for each in found if isinstance(each, Fault)]
    if len(faults) > max(len(found) // 2, _FAULTS_ALWAYS_BORNE):
        yield from faults
        raise KifumillError(
            f"{len(faults)} of the first {len(found)} records are illegal or unreadable, so none"
            " is imported: check the extension, and that the moves are not in an older encoding"
        )
    yield from found


def _hcpe_findings(chunk: Records, first: int, scale: float) -> Findings:
    # dlshogi's hcpe2 has the same size, and keeps hcpe3's flags in the result's upper bits.
    results = np.where(chunk["result"] < 32, chunk["result"] & 3, _NO_CODE)
    positions = decode_positions(HCP, chunk["position"])
    return _findings(chunk, first, positions, chunk["move"].copy(), results, scale)


def _psv_findings(chunk: Records, first: int, scale: float) -> Findings:
    positions, result = decode_positions(PACKED_SFEN, chunk["position"]), chunk["result"]
    side = positions.turns.astype(np.int64)
    results = np.select([result == 0, result == 1, result == -1], [0, 1 + side, 2 - side], _NO_CODE)
    return _findings(chunk, first, positions, _from_yaneuraou(chunk["move"]), results, scale)


def _findings(
    chunk: Records,
    first: int,
    positions: Decoded,
    moves: NDArray[np.uint16],
    results: Records,
    scale: float,
) -> Findings:
    values = to_values(chunk["score"], scale)
    _, full_search, offsets, _, weights = played_move_targets(moves[:1], values[:1])
    columns = positions.sfens, results.tolist(), screen(positions, moves).tolist()
    rows = zip(*columns, moves[:, None], values[:, None], strict=True)
    for index, (sfen, result, ordinary, move, value) in enumerate(rows):
        targets = Targets(value, full_search, offsets, move, weights)
        if not sfen:
            yield Fault(f"record {first + index}", NO_POSITION)
        elif result == _NO_CODE:
            yield Fault(f"record {first + index}", f"{chunk['result'][index]} is no result")
        elif ordinary:
            yield ImportedGame(sfen, move, _RESULTS[result], targets)
        elif move[0] & _NO_MOVE:
            yield Fault(f"record {first + index}", f"move {chunk['move'][index]:#06x} is illegal")
        else:
            kifu = Kifu(0, sfen, move.tolist(), [0], claim=CLAIMS[result])
            yield from from_kifu(kifu, targets, f"record {first + index}")


def _to_yaneuraou(codes: NDArray[np.uint16]) -> NDArray[np.uint16]:
    plain, promoting = codes & (PROMOTES - 1), codes >= PROMOTES
    on_board = np.where(promoting, plain | _YANEURAOU_PROMOTES, plain)
    return np.where(plain >> 7 > DROP, (plain - (DROP << 7)) | _YANEURAOU_DROP, on_board)


def _from_yaneuraou(codes: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """What is no move in YaneuraOu's form comes out as no move in ours."""
    plain, flags = codes & (_YANEURAOU_DROP - 1), codes >> 14
    origin = plain >> 7
    on_board, drops = origin <= DROP, (flags == 1) & (origin >= PAWN) & (origin <= GOLD)
    return np.select(
        [on_board & (flags == 0), on_board & (flags == 2), drops],
        [plain, plain | PROMOTES, plain + (DROP << 7)],
        _NO_MOVE,
    )
