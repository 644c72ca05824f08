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
from kifumill_core.formats.scores import SCALE, game_values
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu, Visits, replay
from kifumill_core.records.game import POLICY_TOTAL
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.handicap import white_may_declare
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError

_BROKEN_OFF = ("aborted", "interrupted")
_TOO_MANY_ZEROS = 10


def from_kifus(records: Iterator[Kifu | Fault], scale: float = SCALE) -> Findings:
    """The games and faults of a text reader's records, in order. `scale` is that of the scores."""
    for record in records:
        if isinstance(record, Fault):
            yield record
        else:
            yield from from_kifu(record, scale=scale)


def from_kifu(
    kifu: Kifu, targets: Targets | None = None, place: str = "", scale: float = SCALE
) -> Findings:
    """The record's faults, then its game if it has one.

    A binary format brings its own `targets`, and names the record by `place`, as it has no lines.
    """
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
    result = _result(position, _claim(kifu, plies), plies)
    if not result.has_result and kifu.claim in ("mate", "declaration"):
        yield MinorFault(
            where, f"the rules deny the {kifu.claim} at its end; the game has no result"
        )
    codes = np.array(kifu.moves[:plies], np.uint16)
    yield from _lost_scores(kifu)
    if targets is None:
        values = _values(kifu, scale)[:plies]
        if not result.has_result and kifu.claim in _BROKEN_OFF and not np.isnan(values).all():
            yield MinorFault(where, "the game was broken off, so its evaluations are left out")
            values[:] = np.nan
        if not kifu.visits:
            yield ImportedGame(
                position.start_sfen, codes, result, played_move_targets(codes, values)
            )
            return
        targets = _searched_targets(kifu, values)
    yield _checked(ImportedGame(position.start_sfen, codes, result, _first(targets, plies)), where)


def _lost_scores(kifu: Kifu) -> Iterator[MinorFault]:
    """One fault for all the moves that have no score but a garbled one."""
    lines = [
        line
        for ply, line in kifu.garbled_scores.items()
        if ply not in kifu.scores and ply not in kifu.analysis
    ]
    if lines:
        more = f", as are {len(lines) - 1:,} more up to line {lines[-1]}" if lines[1:] else ""
        yield MinorFault(
            f"line {lines[0]}",
            f"what seems to be a score is garbled and left out{more}: mend the file's encoding",
        )


def _result(position: Position, claim: Claim, plies: int) -> Result:
    """As `settle`, but White may also declare by the rule for handicap games."""
    declares = claim == "declaration" or (claim == "white" and plies > 1)
    if (
        declares
        and not position.outcome()
        and white_may_declare(position.setup(), position.in_check())
    ):
        return Result("declaration", "white")
    return settle(position, claim, plies)


def _claim(kifu: Kifu, plies: int) -> Claim:
    """Servers write no ending, or an interruption, when a game reaches their move limit."""
    at_the_limit = plies == kifu.move_limit and kifu.claim in ("none", "interrupted")
    return "move_limit" if at_the_limit else kifu.claim


def _ends_there(position: Position, kifu: Kifu) -> bool:
    """Whether a move that cannot be played is how the game ended, and no sign of damage."""
    last_move = len(position.move_codes) == len(kifu.moves) - 1
    return position.outcome() is not None or (last_move and kifu.claim == "foul")


def mover_scores(kifu: Kifu) -> NDArray[np.float64]:
    """(plies,): for the side to move, or NaN. A player's own word comes before analysis."""
    scores = np.full(len(kifu.moves), np.nan)
    analysis = {max(ply, 0): score for ply, score in sorted(kifu.analysis.items())}
    for ply, score in (analysis | _real_scores(kifu.scores)).items():
        scores[ply] = score
    white_starts = kifu.start_sfen.split()[1] == "w"
    scores[0 if white_starts else 1 :: 2] *= -1
    return scores


def _values(kifu: Kifu, scale: float) -> NDArray[np.float32]:
    """(plies,): the mover's chance to win, or NaN."""
    values = game_values(mover_scores(kifu), scale)
    for ply, value in kifu.values.items():
        values[ply] = value
    return values


def _real_scores(scores: dict[int, float]) -> dict[int, float]:
    """Without those of a player who has none and writes 0, as some do against one who has."""
    kept: dict[int, float] = {}
    if any(scores.values()):
        for side in (0, 1):
            own = {ply: score for ply, score in scores.items() if ply % 2 == side}
            kept |= own if any(own.values()) or len(own) < _TOO_MANY_ZEROS else {}
    return kept


def _searched_targets(kifu: Kifu, values: NDArray[np.float32]) -> Targets:
    """For as many plies as `values` has. A move without visits is its own target."""
    searches = [
        kifu.visits.get(ply) or Visits([kifu.moves[ply]], [1]) for ply in range(len(values))
    ]
    codes = [code for search in searches for code in search.codes]
    counts = [count for search in searches for count in search.counts]
    sizes = [len(search.codes) for search in searches]
    return visit_targets(values, np.array(sizes), np.array(codes, np.uint16), np.array(counts))


def visit_targets(
    values: NDArray[np.float32],
    candidates: NDArray[np.int64],
    codes: NDArray[np.uint16],
    counts: NDArray[np.int64],
) -> Targets:
    """Policy targets from visit counts, scaled down where a ply's exceed `POLICY_TOTAL`.

    `values` and `candidates` are (plies,). `codes` and `counts` list each ply's candidates in
    turn. A ply without a visit is not trained on.
    """
    plies = len(values)
    owners = np.repeat(np.arange(plies), candidates)
    totals = np.bincount(owners, counts, plies).astype(np.int64)
    weights = counts * POLICY_TOTAL // np.maximum(totals, POLICY_TOTAL)[owners]
    kept = weights > 0
    offsets = np.zeros(plies + 1, np.int32)
    offsets[1:] = np.bincount(owners[kept], minlength=plies).cumsum()
    return Targets(values, totals > 0, offsets, codes[kept], weights[kept].astype(np.uint16))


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
