"""Which matches a model plays for its rating, and what each adds to the history.

It reads no file and plays no game. No model is made an anchor for its own score: a lucky score
would then lift the curve for good, and every later model with it.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kifumill.arena.elo import Estimate
from kifumill_core.config.rating import RatingSettings
from kifumill_core.run.ratings import Doubling, History, Match

MARKS_PER_DOUBLING = 4
_MOST_MISS = 0.35
"""In doublings: how far the earlier model of a direct match may lie from half of the positions."""
_POSITIONS_PER_GAME = 5000
"""A large match has one game for so many of the run's positions, and costs under 10% of them."""
_ENGINE_SPACING = math.sqrt(2)
"""The ratio between the generations of two models that play the engine."""


class Age(NamedTuple):
    """How far the run had come when a model was published."""

    positions: int
    step: int

    @property
    def mark(self) -> int:
        """Rises by `MARKS_PER_DOUBLING` with each doubling of the positions."""
        return math.floor(MARKS_PER_DOUBLING * math.log2(self.positions))


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The matches of the model `generation`."""

    generation: int
    ages: Mapping[int, Age]
    """By generation, of the models whose age is known."""
    kept: Collection[int]
    """The generations that can be played."""
    settings: RatingSettings

    def anchors(self, history: History) -> list[int]:
        """Those that it plays `rating.games` against. Empty if all are gone."""
        kept = [anchor for anchor in history.anchors if anchor in self.kept]
        earlier = [anchor for anchor in kept if anchor < self.generation]
        return (earlier or kept[:1])[-self.settings.anchors :]

    def with_anchor_matches(self, history: History, results: Mapping[int, Estimate]) -> History:
        """`results` are by anchor, oldest first."""
        if self._is_at_new_mark(history.anchors) or self._anchor_is_outgrown(history):
            history = replace(history, anchors=tuple(sorted({*history.anchors, self.generation})))
        matches = (self._match(anchor, result) for anchor, result in results.items())
        return replace(history, matches=(*history.matches, *matches))

    def half(self, history: History) -> int | None:
        """The kept model that had about half of its positions. An anchor is preferred."""
        if (age := self.ages.get(self.generation)) is None:
            return None
        misses = {
            each: abs(math.log2(age.positions / self.ages[each].positions) - 1)
            for each in self.kept
            if each < self.generation and each in self.ages
        }
        near = [each for each, miss in misses.items() if miss <= _MOST_MISS]
        return min(near, key=lambda each: (each not in history.anchors, misses[each]), default=None)

    def is_doubling_due(self, history: History) -> bool:
        """Whether no model at its mark has played the one of half its positions."""
        return self._is_at_new_mark([doubling.generation for doubling in history.doublings])

    def resumed(self, history: History) -> tuple["Pairing", int] | None:
        """The pairing and the opponent of a match that a stop cut short, if it can go on."""
        match = history.unfinished
        if match is None or match.simulations != self.settings.simulations:
            return None
        if any(n not in self.kept or n not in self.ages for n in (match.generation, match.anchor)):
            return None
        pairing = dataclasses.replace(self, generation=match.generation)
        return (pairing, match.anchor) if pairing.games_left(history) else None

    def games_left(self, history: History) -> int:
        """Of the doubling's match."""
        played = history.unfinished.games if history.unfinished else 0
        return max(0, self.games(self.settings.doubling_games) - played)

    def with_round(self, history: History, earlier: int, result: Estimate) -> History:
        """With more games of the doubling's match, and with its gain once they are all played."""
        if before := history.unfinished:
            result = result.pooled(Estimate(before.score, before.games, before.effective_games))
        history = replace(history, unfinished=self._match(earlier, result))
        if self.games_left(history):
            return history
        return self.with_doubling(replace(history, unfinished=None), earlier, result)

    def with_doubling(self, history: History, earlier: int, result: Estimate) -> History:
        age, earlier_positions = self.ages[self.generation], self.ages[earlier].positions
        span = math.log2(age.positions / earlier_positions)
        elo, low, high = (result.elo(n) / span for n in (result.score, *result.score_interval()))
        doubling = Doubling(
            generation=self.generation,
            positions=age.positions,
            step=age.step,
            earlier=earlier,
            earlier_positions=earlier_positions,
            elo=elo,
            low=low,
            high=high,
            games=result.games,
        )
        doublings = sorted((*history.doublings, doubling), key=lambda each: each.generation)
        return replace(
            history,
            anchors=tuple(sorted({*history.anchors, self.generation})),
            matches=(*history.matches, self._match(earlier, result)),
            doublings=tuple(doublings),
        )

    def is_engine_due(self, history: History) -> bool:
        """Whether no model near this one has played `rating.engine`."""
        low, high = self.generation / _ENGINE_SPACING, self.generation * _ENGINE_SPACING
        return not any(
            match.engine == self.settings.engine and low <= match.generation <= high
            for match in history.engine_matches
        )

    def games(self, most: int) -> int:
        """Of a large match. A young run can afford only a few, and its gains need no more."""
        age = self.ages.get(self.generation)
        affordable = 2 * (age.positions // (2 * _POSITIONS_PER_GAME)) if age else most
        return min(most, max(self.settings.games, affordable))

    def _is_at_new_mark(self, generations: Collection[int]) -> bool:
        marks = {self.ages[each].mark for each in generations if each in self.ages}
        return self.generation in self.ages and self.ages[self.generation].mark not in marks

    def _anchor_is_outgrown(self, history: History) -> bool:
        """Whether the model that was rated last scored well against what is still the latest."""
        last = history.matches[-1] if history.matches else None
        is_latest = last is not None and [last.anchor] == self.anchors(history)[-1:]
        return bool(last and is_latest and last.score >= self.settings.anchor_score)

    def _match(self, opponent: int, result: Estimate) -> Match:
        return Match(self.generation, opponent, *result, self.settings.simulations)
