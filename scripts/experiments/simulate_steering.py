"""Rates made-up runs whose true strength is known, and shows when steering would act.

No game is played: each result is drawn from the two models' true Elo. The runs are shaped like
those of cpu.toml, and the rater has the time that `rating.share` gives it there. A run does not
answer to a decision, so only the first of each kind is of interest.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kifumill.arena.elo import Estimate
from kifumill.ratings.curve import with_curve
from kifumill.ratings.pairing import Age, Pairing
from kifumill.ratings.rater import rest_seconds
from kifumill_core.config import Config
from kifumill_core.config.loading import default_config_path, load_config
from kifumill_core.run.models import Course
from kifumill_core.run.ratings import History, Match
from trainer.learner.publisher import publishing_gap
from trainer.learner.steering import falls_short

POSITIONS_PER_SECOND, STEPS_PER_SECOND, CPU_SECONDS_PER_GAME = 1100, 21, 0.06
MODEL_NOISE = 15
"""The standard deviation of a model's true Elo around its run's curve."""
GAINS = {
    "measured": (162, 115, 28),
    "steady 200": (200, 200, 200),
    "steady 150": (150, 150, 150),
    "flat": (0, 0, 0),
}
"""In the doublings that end at 30, 60 and 120 minutes. Each earlier doubling gains 250."""
MINUTES = 120


@dataclass
class MadeUpRun:
    """A run's models, with when each came and how strong it really is."""

    seconds: list[float]
    ages: dict[int, Age]
    elos: np.ndarray
    rng: np.random.Generator

    def newest(self, seconds: float) -> int:
        return int(np.searchsorted(self.seconds, seconds, "right")) - 1

    def play(self, model: int, opponent: int, games: int) -> Estimate:
        chance = 1 / (1 + 10 ** ((self.elos[opponent] - self.elos[model]) / 400))
        return Estimate(self.rng.binomial(games, chance) / games, games, games)


def made_up_run(gains: tuple[int, int, int], config: Config, seed: int) -> MadeUpRun:
    steps, rng = [0], np.random.default_rng(seed)
    while steps[-1] < 60 * MINUTES * STEPS_PER_SECOND:
        steps.append(steps[-1] + publishing_gap(config.learner, steps[-1]))
    seconds = [step / STEPS_PER_SECOND for step in steps]
    doublings = np.log2(np.maximum(seconds, 1) / 900)
    curve = np.interp(doublings, [-6, 0, 1, 2, 3], np.cumsum([0, 1500, *gains]))
    ages = {
        model: Age(round(seconds[model] * POSITIONS_PER_SECOND), steps[model])
        for model in range(1, len(steps))
    }
    return MadeUpRun(seconds, ages, curve + rng.normal(0, MODEL_NOISE, len(steps)), rng)


def rate_directly(run: MadeUpRun, config: Config, history: History, model: int) -> History:
    """As the rater does."""
    pairing, settings = Pairing(model, run.ages, range(model), config.rating), config.rating
    results = {each: run.play(model, each, settings.games) for each in pairing.anchors(history)}
    history = pairing.with_anchor_matches(history, results)
    if pairing.is_doubling_due(history) and (half := pairing.half(history)) is not None:
        result = run.play(model, half, pairing.games(settings.doubling_games))
        history = pairing.with_doubling(history, half, result)
    return history


def rate_by_chain(run: MadeUpRun, config: Config, history: History, model: int) -> History:
    """With small matches alone, in which a model's own high score makes it an anchor."""
    settings = config.rating
    matches = [
        Match(model, anchor, *run.play(model, anchor, settings.games), settings.simulations)
        for anchor in history.anchors[-settings.anchors :]
    ]
    anchors = [model] * (matches[-1].score >= settings.anchor_score)
    return History(anchors=(*history.anchors, *anchors), matches=(*history.matches, *matches))


Rater = Callable[[MadeUpRun, Config, History, int], History]


def rated(run: MadeUpRun, config: Config, rater: Rater) -> tuple[History, dict[int, float]]:
    """The run's history, and by generation the second at which each rating was done."""
    history, done, now, used = History(anchors=(0,)), dict[int, float](), 0.0, 0.0
    while now < 60 * MINUTES:
        now += rest_seconds(config.rating, now * (rater is rate_directly))
        if (model := run.newest(now)) not in done:
            before, history = len(history.matches), rater(run, config, history, model)
            cost = CPU_SECONDS_PER_GAME * sum(match.games for match in history.matches[before:])
            used += cost
            done[model] = now = max(now + cost, used / config.rating.share)
    players = {each for match in history.matches for each in (match.generation, match.anchor)}
    return with_curve(history, dict.fromkeys(players, 0.0)), done


def late_error(run: MadeUpRun, history: History) -> float:
    """By how much the curve overstates the gain from 30 to 120 minutes."""
    first, last = (
        min(history.ratings, key=lambda each: abs(each.generation - run.newest(60 * minute)))
        for minute in (30, MINUTES)
    )
    return last.elo - first.elo - (run.elos[last.generation] - run.elos[first.generation])


def first_minute(history: History, done: dict[int, float], config: Config, wanted: float) -> float:
    """When a gain first falls short of `wanted`. Infinite if none does."""
    start_steps = config.steering.start_steps
    short = (each for each in history.doublings if falls_short(each, wanted, start_steps, Course()))
    return next((done[each.generation] / 60 for each in short), math.inf)


def spread(minutes: list[float]) -> str:
    acted = [minute for minute in minutes if minute < math.inf]
    if not acted:
        return "never"
    low, middle, high = np.percentile(acted, [5, 50, 95])
    return f"{len(acted) / len(minutes):.0%}, at minute {middle:.0f} ({low:.0f} to {high:.0f})"


def show(name: str, config: Config, runs: int) -> None:
    print(f"{name}: {GAINS[name]}")
    made_up = [made_up_run(GAINS[name], config, seed) for seed in range(runs)]
    for rater in (rate_by_chain, rate_directly):
        results = [rated(run, config, rater) for run in made_up]
        errors = [late_error(run, each[0]) for run, each in zip(made_up, results, strict=True)]
        games = np.mean([sum(match.games for match in each[0].matches) for each in results])
        print(
            f"  {rater.__name__}: error {np.mean(errors):+.0f}, deviation {np.std(errors):.0f}, "
            f"in {games:,.0f} games"
        )
    for action, wanted in (
        ("grows", config.steering.grow_below),
        ("cuts", config.steering.cut_below),
    ):
        print(f"  {action}: {spread([first_minute(*each, config, wanted) for each in results])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("settings", nargs="*", help="as section.key=value")
    options = parser.parse_args()
    for name in GAINS:
        show(name, load_config(default_config_path(), options.settings), options.runs)
