"""An imported record on its way to becoming a game: the rules check it and settle its result."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.kifu import Claim, Fault, Kifu, replay
from kifumill_core.formats.scores import to_values
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.records.legality import check_game
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.results import Colour, Ending
from kifumill_core.system.errors import KifumillError

MAX_PLIES = 2048
_NO_MODELS = np.full(MAX_PLIES, NO_MODEL, np.int32)
_OPPONENT: dict[Colour, Colour] = {"black": "white", "white": "black"}


class Mended(Fault):
    """A fault that cost a part of a record or of a file, and spared the rest."""


class Targets(NamedTuple):
    """The `Game` fields of the same names."""

    search_values: NDArray[np.float32]
    full_search: NDArray[np.bool_]
    policy_offsets: NDArray[np.int32]
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]


class Result(NamedTuple):
    ending: Ending = "unknown"
    winner: Colour | None = None
    has_result: bool = True


NO_RESULT = Result(has_result=False)


class Draft(NamedTuple):
    """A legal game that only lacks an id and a source."""

    start_sfen: str
    move_codes: NDArray[np.uint16]
    result: Result
    targets: Targets

    def game(self, game_id: str = "0" * 32, source: str = "") -> Game:
        values, full_search, offsets, codes, weights = self.targets
        return Game(
            id=game_id,
            start_sfen=self.start_sfen,
            move_codes=self.move_codes,
            ending=self.result.ending,
            winner=self.result.winner,
            has_result=self.result.has_result,
            search_values=values,
            full_search=full_search,
            models=_NO_MODELS[: len(values)],
            policy_offsets=offsets,
            policy_codes=codes,
            policy_weights=weights,
            worker=source,
        )


Findings = Iterator[Draft | Fault]
"""What a reader yields, in the order of the file. A plain `Fault` stands for a lost record."""


def played_move_targets(codes: NDArray[np.uint16], values: NDArray[np.float32]) -> Targets:
    """Where a record has no visit counts, the move that was played is the policy to learn."""
    plies = len(codes)
    offsets = np.arange(plies + 1, dtype=np.int32)
    return Targets(values, np.ones(plies, np.bool_), offsets, codes, np.ones(plies, np.uint16))


def settle(position: Position, claim: Claim, plies: int) -> Result:
    """The result at the last position. The record's claim counts where the rules are silent."""
    if outcome := position.outcome():
        return Result(outcome.ending, outcome.winner)
    mover = position.turn
    match claim:
        case "resign":
            return Result("resign", _OPPONENT[mover])
        case "declaration" if position.can_declare():
            return Result("declaration", mover)
        case "move_limit":
            return Result("move_limit")
        case "draw" | "repetition":  # engines call a draw before the fourth occurrence
            return Result()
        case "black" | "white":
            whole_game = plies > 1  # else it is one position from the middle of a game
            if whole_game and claim != mover:
                return Result("resign", claim)
            return Result(
                "declaration" if whole_game and position.can_declare() else "unknown", claim
            )
    return NO_RESULT


def from_kifus(records: Iterator[Kifu | Fault]) -> Findings:
    for record in records:
        if isinstance(record, Fault):
            yield record
        else:
            yield from from_kifu(record)


def from_kifu(kifu: Kifu, targets: Targets | None = None, place: str = "") -> Findings:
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
        yield Mended(fault.place, f"{fault.cause}; the moves before it are kept")
    assert position is not None
    result = settle(position, kifu.claim, plies)
    if not result.has_result and kifu.claim in ("mate", "declaration"):
        yield Mended(where, f"the rules deny the {kifu.claim} at its end; the game has no result")
    codes = np.array(kifu.moves[:plies], np.uint16)
    if targets is None:
        values = _values(kifu, plies, result)
        yield Draft(position.start_sfen, codes, result, played_move_targets(codes, values))
    else:
        yield _checked(Draft(position.start_sfen, codes, result, _first(targets, plies)), where)


def _ends_there(position: Position, kifu: Kifu) -> bool:
    """Whether a move that cannot be played is how the game ended, and no sign of damage."""
    last_move = len(position.move_codes) == len(kifu.moves) - 1
    return position.outcome() is not None or (last_move and kifu.claim == "foul")


def _values(kifu: Kifu, plies: int, result: Result) -> NDArray[np.float32]:
    scores = np.full(len(kifu.moves), np.nan)
    if result.has_result or kifu.claim != "aborted":
        scores[list(kifu.scores)] = list(kifu.scores.values())
    white_starts = kifu.start_sfen.split()[1] == "w"
    scores[0 if white_starts else 1 :: 2] *= -1
    return to_values(scores[:plies])


def _first(targets: Targets, plies: int) -> Targets:
    values, full_search, offsets, codes, weights = targets
    end = offsets[plies]
    return Targets(
        values[:plies], full_search[:plies], offsets[: plies + 1], codes[:end], weights[:end]
    )


def _checked(draft: Draft, place: str) -> Draft | Fault:
    """The moves are known to be legal. This is about the moves in the policy targets."""
    try:
        check_game(draft.game())
    except KifumillError as error:
        return Fault(place, str(error))
    return draft
