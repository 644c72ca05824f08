"""Shows that export and import take time in proportion to the data, in flat memory.

Each conversion runs in a process of its own, at one size and at ten times that size. Times are CPU
seconds after start-up, and memory is the process's peak. The status is 1 if either grows too much.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from kifumill.data.exports.job import export_games
from kifumill.data.imports.job import Importer, find_sources
from kifumill_core.formats.imported import ImportedGame, Result, Targets
from kifumill_core.formats.teacher.compiling import compile_kernels
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import group_games
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.position import Position
from kifumill_core.store.writer import GameWriter

FORMATS = ("hcpe3", "hcpe", "psv", "csa", "kif", "sfen")
PLIES, CANDIDATES = 100, 16
MOST_TIME_RATIO, MOST_MEMORY_RATIO = 15, 1.2


def random_game(rng: np.random.Generator) -> Game:
    position, candidates = Position(max_plies=PLIES), []
    while (outcome := position.outcome()) is None:
        candidates.append(rng.permutation(position.legal_codes())[:CANDIDATES].astype(np.uint16))
        position.push_code(candidates[-1][0])
    plies, codes = len(candidates), np.concatenate(candidates)
    targets = Targets(
        rng.random(plies, np.float32),
        np.ones(plies, np.bool_),
        np.cumsum([0, *map(len, candidates)], dtype=np.int32),
        codes,
        rng.integers(1, 4000, len(codes), np.uint16),
    )
    moves = np.array(position.move_codes, np.uint16)
    return ImportedGame(
        position.start_sfen, moves, Result(outcome.ending, outcome.winner), targets
    ).game()


def fill_run(folder: Path, pool: list[Game], games: int) -> None:
    """Ids differ, so that import does not take two KIF files for copies."""
    writer = GameWriter(RunFolder.create(folder))
    for group in group_games(replace(pool[n % len(pool)], id=f"{n:032x}") for n in range(games)):
        writer.append(group)


def convert(action: str, folder: Path, extension: str) -> tuple[int, float, float]:
    """Positions, CPU seconds and peak MB."""
    path, started = folder / f"games.{extension}", time.process_time()
    if action == "export":
        positions = export_games(RunFolder.open(folder / "run"), path).positions
    else:
        importer = Importer(RunFolder.create(folder / f"from-{extension}"))
        positions = importer.add_files(find_sources([path])).positions
    seconds = time.process_time() - started
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return positions, seconds, int(peak) / 1024


def measure(action: str, folder: Path, extension: str) -> tuple[int, float, float]:
    with multiprocessing.get_context("fork").Pool(1) as child:  # it inherits the loaded kernels
        return child.apply(convert, (action, folder, extension))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=200, help="the smaller size (default 200)")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    compile_kernels()
    rng = np.random.default_rng(0)
    pool, linear = [random_game(rng) for _ in range(100)], True
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        fill_run(small / "run", pool, arguments.games)
        fill_run(large / "run", pool, 10 * arguments.games)
        print("conversion    positions  positions/s  time ratio  peak MB, small and large")
        for extension in arguments.formats:
            for action in ("export", "import"):
                _, short, low = measure(action, small, extension)
                positions, long, high = measure(action, large, extension)
                linear &= long / short <= MOST_TIME_RATIO and high / low <= MOST_MEMORY_RATIO
                rates = f"{positions:>10,} {positions / long:>12,.0f} {long / short:>11.1f}"
                print(f"{action} {extension:<5} {rates} {low:>8.0f} {high:>5.0f}", flush=True)
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
