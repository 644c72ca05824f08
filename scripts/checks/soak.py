"""`make soak`: run for 20 minutes, and check that memory, open files and positions/s stay flat.

The first third is warm-up. The medians of the second third and of the last are compared. Run it on
an idle machine.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from scripts.checks.harness import Command, status_of

Sample = dict[tuple[str, str], float]
"""By process and measure."""

MEMORY, FILES, SPEED = "memory, MB", "open files", "positions/s"


def take_sample(processes: dict[str, psutil.Process], run: Path) -> Sample:
    """Raises if a process has died: a restart would hide a leak."""
    sample = {("run", SPEED): sum(each.positions_per_second for each in status_of(run).playing)}
    for name, process in processes.items():
        sample[name, MEMORY] = process.memory_info().rss / 2**20
        sample[name, FILES] = process.num_fds()
    return sample


def is_flat(measure: str, before: float, after: float) -> bool:
    if measure == SPEED:  # a shared machine's speed drifts, and games change as the model learns
        return after > 0 and after >= 0.8 * before
    return after <= (before * 1.05 + 2 if measure == MEMORY else before + 2)


def judge(samples: list[Sample]) -> list[tuple[str, str, float, float, bool]]:
    third = len(samples) // 3
    rows = []
    for key in samples[0]:
        before = statistics.median(sample[key] for sample in samples[third : 2 * third])
        after = statistics.median(sample[key] for sample in samples[2 * third :])
        rows.append((*key, before, after, is_flat(key[1], before, after)))
    return rows


def report_flatness(samples: list[Sample]) -> bool:
    rows = judge(samples)
    print(f"\n{'':24}{'second third':>14}{'last third':>14}")
    for name, measure, before, after, flat in rows:
        print(f"{name:12}{measure:12}{before:14.1f}{after:14.1f}  {'flat' if flat else 'FAILED'}")
    return all(row[-1] for row in rows)


def soak(folder: Path, minutes: float, *arguments: str) -> list[Sample]:
    """`kifumill run` in folder/run, with these further arguments."""
    run = folder / "run"
    with Command(folder / "run.log", "run", "--dir", run, *arguments) as launcher:
        launcher.until(lambda: status_of(run).playing, "play to begin")
        processes = {"launcher": psutil.Process(launcher.process.pid), **launcher.children()}
        samples, began = [], time.monotonic()
        for number in range(1, 241):
            time.sleep(max(0.0, began + number * minutes / 4 - time.monotonic()))
            samples.append(take_sample(processes, run))
            if number % 24 == 0:
                print(f"{minutes * number / 240:4.1f} min: {status_of(run).headline()}", flush=True)
        if launcher.stop() != 0:
            raise RuntimeError(launcher.output[-2000:])
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    folder = Path(tempfile.mkdtemp(prefix="kifumill-soak-"))
    print(f"in {folder}, which is kept if anything is wrong", flush=True)
    if not report_flatness(soak(folder, parser.parse_args().minutes)):
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
