"""YaneuraOu's .pack: games back to back, each a start, moves with scores, and an ending.

| part | bytes |
|---|---|
| start | 1 for the usual position; or 0, an HCP and a u16 move number |
| each move | a u16 Apery code, and an i16 score for the side to move |
| ending | a u16 with the result in both of its squares, and a byte for the reason |
"""

import struct
from typing import BinaryIO

import numpy as np

from kifumill_core.formats.imported import (
    CLAIMS,
    NO_POSITION,
    NO_SKIP,
    BinaryFindings,
    Findings,
    ImportedGame,
    MinorFault,
    Skip,
    played_move_targets,
)
from kifumill_core.formats.scores import PSV_SCALE, game_values
from kifumill_core.formats.teacher.game_files import (
    IS_MOVE,
    DamageError,
    GameFormat,
    Take,
    read_game_file,
    start_sfen,
)
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu
from kifumill_core.formats.text.kifu_import import from_kifu
from kifumill_core.shogi.notation import START_SFEN

_USUAL_START, _OWN_START = 1, 0
_START = struct.Struct("<32sH")  # position, move number
_PLY = np.dtype([("move", "<u2"), ("score", "<i2")])
_ENDING_BYTES = 3
_MOVE_LIMIT = 2
_UNDECIDED: dict[int, Claim] = {3: "interrupted", 4: "aborted", 5: "foul"}
"""By reason: endings that say nothing of who stood better. The second is a loss on time."""
_MOST_PLIES = 1 << 16  # beyond these, the ending is taken for lost


def read_pack(file: BinaryIO, scale: float = PSV_SCALE, skip: Skip = NO_SKIP) -> BinaryFindings:
    """The games of a .pack. It has no visit counts, so the move played is the policy target."""
    return read_game_file(PACK, file, scale, skip)


def _consume(take: Take) -> None:
    (kind,) = take(1)
    if kind != _USUAL_START and (kind != _OWN_START or not any(take(_START.size))):
        raise DamageError
    for _ in range(_MOST_PLIES):
        code = int.from_bytes(take(2), "little")
        if code & 127 == code >> 7:
            if code & 127 < len(CLAIMS) and (take(1)[0] or code):  # no draw is by resignation
                return
            break
        if not IS_MOVE[code]:
            break
        take(2)
    raise DamageError


def _moves_at(data: bytes) -> int:
    return 1 if data[0] == _USUAL_START else 1 + _START.size


def _could_begin(data: bytes) -> bool:
    return len(data) < _moves_at(data) or bool(_start(data))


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
    codes, values = plies["move"].copy(), game_values(plies["score"], scale)
    kifu = Kifu(0, sfen, codes.tolist(), [0] * len(codes), claim=_UNDECIDED.get(reason, claim))
    for found in from_kifu(kifu, played_move_targets(codes, values), place):
        if isinstance(found, Fault):
            yield found
        elif _has_scores_but_broke_off(found, kifu.claim):
            yield MinorFault(place, "the game was broken off, so its evaluations are left out")
            blank = np.full(len(found.move_codes), np.nan, np.float32)
            yield found._replace(targets=found.targets._replace(search_values=blank))
        else:
            yield found.with_exact_scores(plies["score"], scale)


def _has_scores_but_broke_off(game: ImportedGame, claim: Claim) -> bool:
    broke_off = claim in ("interrupted", "aborted") and not game.result.has_result
    return broke_off and not np.isnan(game.targets.search_values).all()


PACK = GameFormat(_consume, _could_begin, _examine)
