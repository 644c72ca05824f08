"""Compare recipes by short runs: each trains from random weights, then plays a reference model.

python scripts/experiments/trials.py "" search.simulations=32 network.blocks=4,network.channels=64

A recipe is configs/cpu.toml with those settings changed. Each run has one core, for its worker and
its learner together, so that as many run at once as there are cores. Finished steps are kept in
--dir and not repeated.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from scripts.checks.harness import status_of

KIFUMILL = [sys.executable, "-P", "-m", "kifumill"]
CONFIG = Path(__file__).resolve().parents[2] / "configs" / "cpu.toml"


def overrides(recipe: str) -> list[str]:
    return [word for setting in recipe.split(",") if setting for word in ("--set", setting)]


def match(a: Path, b: Path | str, folder: Path, games: int, simulations: int, *more: str) -> Any:
    """Play `kifumill arena`, unless `folder` already holds its result."""
    result = folder / "result.json"
    if not result.exists():
        shutil.rmtree(folder, ignore_errors=True)
        size = ["--games", str(games), "--simulations", str(simulations), "--seed", "1"]
        command = [*KIFUMILL, "arena", str(a), str(b), *size, "--save", str(folder), "--json"]
        result.write_bytes(subprocess.check_output([*command, *more], stderr=subprocess.DEVNULL))
    return json.loads(result.read_text())


def in_words(result: Any) -> str:
    figures = "{score:.1%}, {elo:+.0f} Elo ({elo_low:+.0f} to {elo_high:+.0f}), {games} games"
    return figures.format_map(result)


def train_side_by_side(recipes: Sequence[str], folder: Path, minutes: float) -> list[Path]:
    cores: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def train(recipe: str) -> Path:
        run = folder / (recipe or "defaults")
        if not (run / "done").exists():
            shutil.rmtree(run, ignore_errors=True)
            core = cores.get()
            options = ["--dir", str(run), "--duration", f"{minutes}m", "--set", "rating.share=0"]
            command = [*KIFUMILL, "run", str(CONFIG), "--quiet", *options, *overrides(recipe)]
            try:
                subprocess.check_output(["taskset", "-c", str(core), *command])
            finally:
                cores.put(core)
            (run / "done").touch()
        return run

    with ThreadPoolExecutor(cores.qsize()) as pool:
        return list(pool.map(train, recipes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="+", help="KEY=VALUE,... The first is the reference.")
    parser.add_argument("--dir", type=Path, default=Path("runs/trials"))
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--simulations", type=int, default=16, help="In the matches.")
    options = parser.parse_args()
    reference, *runs = train_side_by_side(options.recipes, options.dir, options.minutes)
    print(f"{reference.name}: {status_of(reference).headline()}")
    for run in runs:
        saved = run / "matches" / reference.name
        result = match(run, reference, saved, options.games, options.simulations)
        print(f"{run.name}: {status_of(run).headline()}; {in_words(result)}", flush=True)


if __name__ == "__main__":
    main()
