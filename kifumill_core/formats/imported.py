"""What the readers of games give: legal games with settled results, and the faults between them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.formats.scores import exact_scores
from kifumill_core.formats.text.kifu import Claim, Fault
from kifumill_core.records.engine_side import EngineSide, with_engine_side
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.shogi.position import Position
from kifumill_core.shogi.results import Colour, Ending

MAX_PLIES = 2048
CLAIMS: tuple[Claim, ...] = ("draw", "black", "white")
"""By the result code of hcpe, hcpe3 and .pack."""
NO_POSITION = "these bytes are no position"
_NO_MODELS = np.full(MAX_PLIES, NO_MODEL, np.int32)
_OPPONENT: dict[Colour, Colour] = {"black": "white", "white": "black"}


class MinorFault(Fault):
    """A fault that cost a part of a record or of a file, and spared the rest."""


class Truncation(MinorFault):
    """The file ends inside this record. Those before it are whole."""


class Unread(NamedTuple):
    """A damaged stretch of a binary file, in which no record can be made out."""

    record: int
    """The first that is lost, from 1."""
    start: int
    """In bytes, like the rest."""
    size: int | None = None
    """None if it reaches to the end of the file."""
    sound_bytes: int = 0
    """With no `size`: where the last legal game before it ends."""


class Skip(NamedTuple):
    """The beginning of a file that a run already has. A record within either bound is not read."""

    records: int = 0
    size: int = 0
    """In bytes for a binary file, and in lines for a text."""


NO_SKIP = Skip()


class Targets(NamedTuple):
    """The `Game` fields of the same names."""

    search_values: NDArray[np.float32]
    full_search: NDArray[np.bool_]
    policy_offsets: NDArray[np.int32]
    policy_codes: NDArray[np.uint16]
    policy_weights: NDArray[np.uint16]


class Result(NamedTuple):
    """The `Game` fields of the same names. The default is a draw for no known reason."""

    ending: Ending = "unknown"
    winner: Colour | None = None
    has_result: bool = True


NO_RESULT = Result(has_result=False)


class ImportedGame(NamedTuple):
    """A legal game that only lacks an id and a source."""

    start_sfen: str
    move_codes: NDArray[np.uint16]
    result: Result
    targets: Targets
    record: int = 0
    """Its place in its file, from 1, where that is known."""
    engine: EngineSide | None = None
    exact_scores: NDArray[np.float32] | None = None
    """As in `Game`, if the game needs them."""

    def with_exact_scores(self, scores: NDArray[np.integer], scale: float) -> "ImportedGame":
        """`scores` are those that its values came from. They may go on past its end."""
        exact = exact_scores(scores[: len(self.move_codes)], scale)
        exact[np.isnan(self.targets.search_values)] = np.nan
        return self if np.isnan(exact).all() else self._replace(exact_scores=exact)

    def game(self, game_id: str = "0" * 32, source: str = "") -> Game:
        """`source` becomes the game's worker."""
        values, full_search, offsets, codes, weights = self.targets
        game = Game(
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
            exact_scores=self.exact_scores,
        )
        return with_engine_side(game, self.engine) if self.engine else game


Findings = Iterator[ImportedGame | Fault]
"""What a reader yields, in the order of the file. A plain `Fault` stands for a lost record."""
BinaryFindings = Iterator[ImportedGame | SinglePositions | Fault | Unread]


def result_code(game: Game) -> int:
    """The index of the game's result in `CLAIMS`."""
    return CLAIMS.index(game.winner or "draw")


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
