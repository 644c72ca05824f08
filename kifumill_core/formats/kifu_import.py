"""From a `Kifu` to an `ImportedGame`: the rules check its moves, and its notes become targets."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.imported import (
    MAX_PLIES,
    Findings,
    ImportedGame,
    MinorFault,
    Result,
    Targets,
    played_move_targets,
    settle,
)
from kifumill_core.formats.kifu import Fault, Kifu, replay
from kifumill_core.formats.scores import SCALE, game_values
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError


def from_kifus(records: Iterator[Kifu | Fault], scale: float = SCALE) -> Findings:
    for record in records:
        if isinstance(record, Fault):
            yield record
        else:
            yield from from_kifu(record, scale=scale)


def from_kifu(
    kifu: Kifu, targets: Targets | None = None, place: str = "", scale: float = SCALE
) -> Findings:
    """`place` names the record in a file that has no lines."""
    where = place or f"line {kifu.line}"
    if not 0 < len(kifu.moves) <= MAX_PLIES:
        yield Fault(where, f"a game needs 1 to {MAX_PLIES:,} moves, and this has {len(kifu.moves)}")
        return
    position, fault = replay(kifu)
    plies = 0 if position is None else len(position.move_codes)
    if fault is not None:
        fault = Fault(place or fault.place, fault.cause)
        if position is None or not plies or not _ends_there(position, kifu):
            yield fault
            return
        yield MinorFault(fault.place, f"{fault.cause}; the moves before it are kept")
    assert position is not None
    result = settle(position, kifu.claim, plies)
    if not result.has_result and kifu.claim in ("mate", "declaration"):
        yield MinorFault(
            where, f"the rules deny the {kifu.claim} at its end; the game has no result"
        )
    codes = np.array(kifu.moves[:plies], np.uint16)
    if targets is None:
        values = _values(kifu, plies, result, scale)
        yield ImportedGame(position.start_sfen, codes, result, played_move_targets(codes, values))
    else:
        yield _checked(
            ImportedGame(position.start_sfen, codes, result, _first(targets, plies)), where
        )


def _ends_there(position: Position, kifu: Kifu) -> bool:
    """Whether a move that cannot be played is how the game ended, and no sign of damage."""
    last_move = len(position.move_codes) == len(kifu.moves) - 1
    return position.outcome() is not None or (last_move and kifu.claim == "foul")


def _values(kifu: Kifu, plies: int, result: Result, scale: float) -> NDArray[np.float32]:
    scores = np.full(len(kifu.moves), np.nan)
    if result.has_result or kifu.claim != "aborted":
        scores[list(kifu.scores)] = list(kifu.scores.values())
    white_starts = kifu.start_sfen.split()[1] == "w"
    scores[0 if white_starts else 1 :: 2] *= -1
    return game_values(scores[:plies], scale)


def _first(targets: Targets, plies: int) -> Targets:
    values, full_search, offsets, codes, weights = targets
    end = offsets[plies]
    return Targets(
        values[:plies], full_search[:plies], offsets[: plies + 1], codes[:end], weights[:end]
    )


def _checked(imported: ImportedGame, place: str) -> ImportedGame | Fault:
    """The moves are known to be legal. This is about the moves in the policy targets."""
    try:
        check_game(imported.game())
    except KifumillError as error:
        return Fault(place, str(error))
    return imported
