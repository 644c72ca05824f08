"""Times the Elo fit on made-up histories, in which each model plays the latest anchors."""

import argparse
import random
import time

from kifumill.ratings.fit import fit_ratings
from kifumill_core.config.rating import RatingSettings
from kifumill_core.run.ratings import Match


def made_up_matches(models: int, settings: RatingSettings) -> list[Match]:
    """Each model is 5 Elo above the one before."""
    chance, anchors, matches, games = random.Random(0), [0], [], settings.games
    for model in range(1, models):
        for anchor in anchors[-settings.anchors :]:
            expected = 1 / (1 + 10 ** (5 * (anchor - model) / 400))
            score = sum(chance.random() < expected for _ in range(games)) / games
            matches.append(Match(model, anchor, score, games, games, settings.simulations))
        if matches[-1].score >= settings.anchor_score:
            anchors.append(model)
    return matches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=int, nargs="*", default=[3000, 30_000, 100_000])
    for count in parser.parse_args().models:
        history = made_up_matches(count, RatingSettings())
        began = time.perf_counter()
        fit_ratings(history, dict.fromkeys(range(count), 0.0))
        print(f"{count:,} models, {len(history):,} matches: {time.perf_counter() - began:.2f} s")
