"""`make experiment`: train with Gumbel and with PUCT for 30 minutes each, and measure both.

It needs two idle cores, Debian's fairy-stockfish and gpsshogi, and about 90 minutes. Finished
steps are kept in --dir and not repeated. Each long run is also judged as a soak.
"""

import argparse
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from generator.selfplay.resignation import THRESHOLDS, resignations
from kifumill import read_games
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from scripts.checks.harness import status_of
from scripts.checks.soak import report_flatness, soak
from scripts.experiments.trials import (
    CONFIG,
    KIFUMILL,
    in_words,
    match,
    overrides,
    train_side_by_side,
)

PUCT_SIMULATIONS = (16, 64, 200)
LADDER = ("fairy-skill-minus20", "fairy-skill0", "fairy-300", "fairy-1000", "gps-1", "gps-2")
GAMES, SHORT_RUN_GAMES, TARGET_RUNG_GAMES, LADDER_GAMES = 200, 80, 100, 30
EQUAL_SIMULATIONS, LADDER_SIMULATIONS = 32, 200
NETWORKS = ("", "network.seed=1", "network.global_pooling=false", "network.history_units=32")
STEPS = 1200
ONE_MODEL = f"learner.publish_steps={STEPS},learner.max_publish_steps={STEPS}"
OFF_THE_LADDER = 0.1
"""A model that scores less than this against one rung does not play the next."""


def puct(simulations: int) -> str:
    return f"search.algorithm=puct,search.simulations={simulations}"


def best_puct(folder: Path, minutes: float) -> str:
    """The recipe whose short run scores most in a round robin."""
    recipes = [puct(simulations) for simulations in PUCT_SIMULATIONS]
    runs, points = train_side_by_side(recipes, folder, minutes), dict.fromkeys(recipes, 0.0)
    for index, run in enumerate(runs):
        for other in runs[:index]:
            result = match(run, other, run / "matches" / other.name, SHORT_RUN_GAMES, 16)
            print(f"short runs, {run.name} against {other.name}: {in_words(result)}", flush=True)
            points[run.name] += result["score"]
            points[other.name] += 1 - result["score"]
    return max(recipes, key=points.__getitem__)


def train(folder: Path, recipe: str, minutes: float) -> Path:
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        report_flatness(soak(folder, minutes, str(CONFIG), *overrides(recipe)))
        (folder / "done").touch()
    print(f"{folder.name}: {status_of(folder / 'run').headline()}", flush=True)
    return folder / "run" / "models"


def report_resignations(run: Path) -> None:
    """Played-out games say how often the threshold of their time would have been wrong."""
    counts = np.zeros(2, np.int64)
    for game in read_games(run):
        if game.played_out and (threshold := json.loads(game.settings)["resign_below"]):
            counts += np.array(resignations(game))[:, THRESHOLDS.tolist().index(threshold)]
    print(f"false resignations: {counts[1]} of {counts[0]}", flush=True)


def climb(name: str, model: Path, matches: Path, long_rungs: tuple[str, ...] = ()) -> None:
    for rung in LADDER:
        games = TARGET_RUNG_GAMES if rung in long_rungs else LADDER_GAMES
        result = match(model, rung, matches / f"{name}-{rung}", games, LADDER_SIMULATIONS)
        print(f"{name} model against {rung}: {in_words(result)}", flush=True)
        if result["score"] < OFF_THE_LADDER:
            return


def compare_networks(games: Path, folder: Path) -> None:
    """Train each variant for the same steps on the same games, and give its held-out loss."""

    def held_out(recipe: str) -> str:
        run = RunFolder.create(folder / (recipe or "defaults"))
        if not read_learner_history(run):
            shutil.copytree(games / "shards", run.shards, dirs_exist_ok=True)
            settings = overrides(f"{recipe},{ONE_MODEL},learner.validation_samples=8192")
            command = [*KIFUMILL, "train", "--dir", str(run.path), "--steps", str(STEPS), *settings]
            one_core = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            subprocess.run(command, env=one_core, check=True, capture_output=True)
        return f"{run.path.name}: held-out loss {read_learner_history(run)[-1].held_out}"

    with ThreadPoolExecutor(2) as pool:
        print("\n".join(pool.map(held_out, NETWORKS)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default=Path("runs/experiment"))
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--short-minutes", type=float, default=3)
    options = parser.parse_args()
    folder, matches = options.dir.resolve(), options.dir / "matches"

    models = train(folder / "gumbel", "", options.minutes)
    report_resignations(models.parent)
    first, last = models / "000000.onnx", models / "latest.onnx"
    result = match(last, first, matches / "last-first", GAMES, EQUAL_SIMULATIONS)
    print(f"last model against first: {in_words(result)}", flush=True)

    recipe = best_puct(folder / "short", options.short_minutes)
    rival = train(folder / "puct", recipe, options.minutes) / "latest.onnx"
    for search in ("gumbel", "puct"):
        both = overrides(f"search.algorithm={search}")
        result = match(last, rival, matches / f"puct-by-{search}", GAMES, EQUAL_SIMULATIONS, *both)
        print(f"against {recipe}, both searching by {search}: {in_words(result)}", flush=True)

    climb("last", last, matches, long_rungs=LADDER[-2:])
    climb("first", first, matches)
    compare_networks(models.parent, folder / "networks")


if __name__ == "__main__":
    main()
