"""How much is to be played, over any number of spells of play."""

from generator.selfplay.stats import PlayStats


class Goal:
    """Met at `games` games or `positions` trainable positions, whichever comes first."""

    def __init__(self, games: int | None = None, positions: int | None = None) -> None:
        self.games_left, self.positions_left = games, positions
        self.games = self.positions = 0
        """Finished so far."""

    @property
    def is_set(self) -> bool:
        return self.games_left is not None or self.positions_left is not None

    @property
    def is_met(self) -> bool:
        return 0 in (self.games_left, self.positions_left)

    def count(self, spell: PlayStats) -> None:
        """Take in the totals of a spell that has ended."""
        self.games += spell.games
        self.positions += spell.trainable
        if self.games_left is not None:
            self.games_left -= spell.games
        if self.positions_left is not None:
            self.positions_left = max(0, self.positions_left - spell.trainable)
