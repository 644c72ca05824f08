"""What CSA and KIF both say of a stored game, before each spells it in its own way."""

import math
import re
from collections.abc import Iterator

import numpy as np

from kifumill_core.formats.scores import game_scores
from kifumill_core.formats.text.pieces import Step, steps
from kifumill_core.records.engine_side import engine_side
from kifumill_core.records.game import Game
from kifumill_core.records.values import Values
from kifumill_core.shogi.sfen import Setup

_LONGEST_NAME = 64
# The arena stores its games as from "A NAME vs B NAME" or "B NAME vs A NAME", Black first.
_ARENA = re.compile(r"(?P<black>(?P<label>[AB]) .*?) vs (?P<white>(?!(?P=label))[AB] .*)", re.S)


def scored_steps(
    game: Game, start: Setup, scale: float, scores: Values | None = None
) -> Iterator[tuple[Step, int | None]]:
    """Each move with its score from Black's side, or None where it has no search value.

    `scores` are (plies,), for the side to move or NaN. They stand in for the game's values.
    """
    if scores is None:
        scores = game.search_values.copy()
        for first in (0, 1):  # by side, as a player whose scores are all 0 is read as having none
            scores[first::2] = game_scores(scores[first::2], scale)
        scores[np.isnan(game.search_values)] = np.nan
    for step, score in zip(steps(start, game.move_codes.tolist()), scores.tolist(), strict=True):
        yield step, None if math.isnan(score) else int(-score if step.side else score)


def player_names(game: Game) -> tuple[str, str]:
    """Black's and White's. An arena game's source names both. Any other names all but an engine."""
    arena = _ARENA.fullmatch(game.worker)
    black, white = (arena["black"], arena["white"]) if arena else (game.worker, game.worker)
    if not arena and (engine := engine_side(game)):
        name = engine.name or "USI engine"
        black, white = (name, white) if engine.colour == "black" else (black, name)
    return _harmless(black), _harmless(white)


def loser_moves(game: Game, start: Setup) -> bool:
    """Whether the side to move in the last position of a decided game is the one that lost."""
    return (start.turn + len(game)) % 2 == (game.winner == "black")


def without_number(sfen: str) -> str:
    """An SFEN's board, side and hands."""
    return " ".join(sfen.split()[:3])


def _harmless(name: str) -> str:
    """The name without what ends a line or a statement or starts a comment."""
    kept = (c if c.isprintable() and c not in ",'，" else "_" for c in name[:_LONGEST_NAME])
    return "".join(kept) or "kifumill"
