#!/usr/bin/env python3
"""Two PyTorch ranks on the CPU against one, with a core each: `kifumill train` on the same file.

Both take the same steps on minibatches of the same size. The speed is the median of what the
learner reports each second, so it leaves out the start, and the validation that rank 0 does alone.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.reports.learner import Losses, read_learner_report


def train(ranks: int, options: argparse.Namespace, seed: int) -> tuple[float, Losses | None]:
    """Samples a second, and the held-out losses."""
    with tempfile.TemporaryDirectory(prefix="kifumill-ranks-") as folder:
        settings = ["learner.backend=torch", "learner.batch_size=128"]
        settings += [f"network.{size}" for size in ("blocks=4", "channels=64", f"seed={seed}")]
        settings.append(f"learner.publish_steps={options.steps}")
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
        run, speeds = RunFolder.create(folder), []
        with subprocess.Popen(command, env=one_core, stdout=subprocess.DEVNULL) as training:
            while training.poll() is None:
                time.sleep(1)
                if (report := read_learner_report(run)) and report.state == "training":
                    speeds += [report.samples_per_second] * (report.step > 1)
        if training.returncode or not (report := read_learner_report(run)):
            sys.exit("the training failed")
    return statistics.median(speeds), report.held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="hcpe, hcpe3 or PSV")
    parser.add_argument("--steps", type=int, default=80)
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
