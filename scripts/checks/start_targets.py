"""Measures how quickly kifumill starts, as two ratios. Run it in a clone, on a quiet machine.

1. A cold `kifumill setup` on two cores, in wall time, against a git revision.
2. One short game with a warm cache, in CPU time, from a wheel against the clone. The wheel gets the
   clone's cache, and must find all of its kernels there.

Both use this environment's packages, which must include Chainer. The exit status is 1 on a miss.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from pathlib import Path

CLONE = Path(__file__).resolve().parents[2]
COLD_TARGET, WARM_TARGET = 0.55, 1.10
GAME = ["generate", "--games", "1", "--seed", "1", "--quiet", "--set", "selfplay.max_plies=8"]


def kifumill(root: Path, cache: Path, *arguments: str | Path) -> tuple[float, float]:
    """Run the copy in `root`, and give the wall and CPU seconds."""
    variables = os.environ | {"PYTHONPATH": str(root), "KIFUMILL_CACHE": str(cache)}
    variables["PYTHONPYCACHEPREFIX"] = str(cache.parent / "bytecode")  # the same for each copy
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-P", "-m", "kifumill", *arguments]
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return time.monotonic() - began, cpu


def export(revision: str, folder: Path) -> Path:
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "-C", CLONE, "archive", "--output", archive, revision], check=True)
    shutil.unpack_archive(archive, folder)
    return folder


def install_wheel(folder: Path) -> Path:
    """Into a folder that holds all of this environment's other packages, as pip would put it."""
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]
    subprocess.run([*build, folder.parent, CLONE], check=True)
    with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    for other in Path(sysconfig.get_path("purelib")).iterdir():
        if not (folder / other.name).exists():
            (folder / other.name).symlink_to(other)
    return folder


def cold_ratio(revision: str, scratch: Path) -> float:
    old = export(revision, scratch / "old")
    for root in (old, CLONE):  # so that neither pays for the libraries' bytecode
        imports = "import kifumill.cli, kifumill.machine.compiling"
        variables = {"PYTHONPATH": str(root), "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
        variables |= {"PYTHONDONTWRITEBYTECODE": "", "KIFUMILL_CACHE": str(scratch / "unused")}
        subprocess.run([sys.executable, "-Pc", imports], env=os.environ | variables, check=True)
    theirs, _ = kifumill(old, scratch / "old-cache", "setup")
    ours, _ = kifumill(CLONE, scratch / "cache", "setup")
    print(f"cold setup: {ours:.1f} s, against {theirs:.1f} s at {revision}")
    return ours / theirs


def warm_ratio(rounds: int, scratch: Path) -> float:
    cache, wheel = scratch / "cache", install_wheel(scratch / "site-packages")
    kifumill(CLONE, cache, "setup")
    compiled = set(cache.rglob("*.nbc"))
    seconds: dict[Path, list[float]] = {wheel: [], CLONE: []}
    for number in range(rounds + 1):
        for root, times in seconds.items():
            run = scratch / f"run-{number}-{root.name}"
            times.append(kifumill(root, cache, *GAME, "--dir", run)[1])
    if set(cache.rglob("*.nbc")) != compiled:
        sys.exit("a warm start compiled kernels")
    ours, theirs = (statistics.median(times[1:]) for times in seconds.values())
    print(f"warm game: {ours:.2f} CPU-seconds from a wheel, against {theirs:.2f} from the clone")
    return ours / theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REVISION", help="Without it, only the warm start.")
    parser.add_argument("--rounds", type=int, default=7, help="Warm games for each side.")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        if options.against:
            results.append(("cold", cold_ratio(options.against, Path(scratch)), COLD_TARGET))
        results.append(("warm", warm_ratio(max(1, options.rounds), Path(scratch)), WARM_TARGET))
    for name, ratio, target in results:
        print(f"{name}: {ratio:.2f}, target {target:.2f}: {'met' if ratio <= target else 'MISSED'}")
    return any(ratio > target for _, ratio, target in results)


if __name__ == "__main__":
    sys.exit(main())
