"""What the latest self-play games say about the health of a run."""

from collections.abc import Iterable

import msgspec

from kifumill_core.records.engine_side import engine_side
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.shogi.notation import START_SFEN

RECENT_GAMES = 1000


class RecentPlay(msgspec.Struct, frozen=True, kw_only=True):
    """Counts over the latest self-play games."""

    games: int = 0
    mean_plies: float = 0.0
    draws: int = 0
    repeats: int = 0
    """Games with the start and the moves of another, which is itself not counted."""
    decided: int = 0
    """Distinct games from the usual start that someone won. Handicaps would bias the count."""
    black_wins: int = 0
    """Of those."""
    engine_games: int = 0
    """Games against engines, which none of the other counts include."""
    engine_points: float = 0.0
    """The run's models' points in those."""

    def __str__(self) -> str:
        text = (
            f"{self.games:,} games, {self.mean_plies:.0f} plies, "
            f"{self.draws / max(1, self.games):.0%} drawn, {self.repeats:,} repeated"
        )
        if self.decided:
            text += f", Black won {self.black_wins / self.decided:.0%} of {self.decided:,}"
        if self.engine_games:
            score = self.engine_points / self.engine_games
            text += f"; scored {score:.0%} in {self.engine_games:,} against engines"
        return text


def has_usual_start(game: Game) -> bool:
    """Whether the game began at the even starting position."""
    return game.start_sfen.split()[:3] == START_SFEN.split()[:3]


def summarise_play(games: Iterable[Game]) -> RecentPlay:
    """Imported games are left out: they say nothing of how this run plays."""
    ours = [(game, engine_side(game)) for game in games if (game.models != NO_MODEL).any()]
    played = [game for game, engine in ours if not engine]
    points = [
        0.5 if game.winner is None else float(game.winner != engine.colour)
        for game, engine in ours
        if engine
    ]
    distinct = {(game.start_sfen, game.move_codes.tobytes()): game for game in played}
    winners = [game.winner for game in distinct.values() if game.winner and has_usual_start(game)]
    return RecentPlay(
        games=len(played),
        mean_plies=sum(map(len, played)) / max(1, len(played)),
        draws=sum(game.has_result and game.winner is None for game in played),
        repeats=len(played) - len(distinct),
        decided=len(winners),
        black_wins=winners.count("black"),
        engine_games=len(points),
        engine_points=sum(points),
    )
