"""Lengths, endings and openings, counted over a sample of games."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kifumill.monitor.recent import has_usual_start
from kifumill_core.records.game import Game
from kifumill_core.shogi.notation import move_to_usi

OPENING_PLIES = 4


class Line(NamedTuple):
    """A start position and the first moves from it."""

    start_sfen: str
    """Empty for the usual start."""
    moves: str


@dataclass
class Results:
    """Counts of games by who won."""

    games: int = 0
    black: int = 0
    white: int = 0
    drawn: int = 0

    def add(self, game: Game) -> None:
        self.games += 1
        self.black += game.winner == "black"
        self.white += game.winner == "white"
        self.drawn += game.has_result and game.winner is None


@dataclass
class GameStatistics:
    """What the report shows of a sample of games."""

    results: Results = field(default_factory=Results)
    lengths: list[int] = field(default_factory=list)
    endings: dict[str, Results] = field(default_factory=lambda: defaultdict(Results))
    openings: dict[Line, Results] = field(default_factory=lambda: defaultdict(Results))
    first_moves: Counter[str] = field(default_factory=Counter)
    """From the usual start."""
    first_game: Game | None = None


def count_games(games: Iterable[Game]) -> GameStatistics:
    """Results, lengths, endings and openings, in one pass over the games."""
    counts = GameStatistics()
    for game in games:
        if counts.first_game is None:
            counts.first_game = game
        counts.results.add(game)
        counts.lengths.append(len(game))
        counts.endings[game.ending].add(game)
        if len(game) >= OPENING_PLIES:  # a lone teacher position has no opening
            moves = [move_to_usi(code) for code in game.move_codes[:OPENING_PLIES].tolist()]
            start = "" if has_usual_start(game) else game.start_sfen
            counts.openings[Line(start, " ".join(moves))].add(game)
            counts.first_moves.update([] if start else moves[:1])
    return counts
