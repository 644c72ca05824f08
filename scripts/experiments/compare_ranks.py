#!/usr/bin/env python3
"""Two PyTorch ranks on the CPU against one, with a core each: `kifumill train` on the same file.

Both take the same steps on minibatches of the same size. The speed is that between the first model
and the last, so it leaves out the start, and includes the last checkpoint and its validation.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.learner_report import Losses


def train(ranks: int, options: argparse.Namespace, seed: int) -> tuple[float, Losses | None]:
    """Samples a second, and the held-out losses."""
    with tempfile.TemporaryDirectory(prefix="kifumill-ranks-") as folder:
        settings = ["learner.backend=torch", "learner.validation_samples=512"]
        settings += [f"network.{size}" for size in ("blocks=4", "channels=64", f"seed={seed}")]
        settings.append(f"learner.publish_steps={options.steps // 2}")
        command = [
            sys.executable,
            "-m",
            "kifumill",
            "train",
            "--dir",
            folder,
            "--data",
            options.file,
        ]
        command += [f"--steps={options.steps}", f"--gpus={','.join(['-1'] * ranks)}"]
        command += [f"--set={setting}" for setting in (*settings, *options.set)]
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=one_core, check=True, capture_output=True)
        first, *_, last = read_learner_history(RunFolder.open(folder))
    return (last.samples - first.samples) / (last.time - first.time), last.held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="hcpe, hcpe3 or PSV")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    options, ratios = parser.parse_args(), []
    for seed in range(options.rounds):
        (one, alone), (two, together) = (train(ranks, options, seed) for ranks in (1, 2))
        print(
            f"one rank {one:,.0f} samples/s, held out {alone}; two {two:,.0f}, {together}",
            flush=True,
        )
        ratios.append(two / one)
    print(
        f"two ranks: {statistics.median(ratios):.2f} x one ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
