"""Measure the worker and the collector against their baselines. Run it on an idle machine.

python scripts/checks/speed_targets.py [search] [scaling] [feed] [swap] [ingest] [relabel]
    [shuffle] [convert] [book] [mate] [importing] [exporting] [window] [keep_up] [memory] [start]

The contenders of a ratio take turns, each in a new process, and the median of seven rounds counts.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROUNDS = 7
SECONDS = "2"
KIFUMILL = [sys.executable, "-P", "-m", "kifumill"]
ROOTS = Path(__file__).parents[2] / "tests" / "data" / "positions.sfen"
SEARCH = ["bench", "search", "--json", "--openings", str(ROOTS), "--seconds"]


def yardstick() -> float:
    script = Path(__file__).with_name("yardstick.py")
    return float(subprocess.check_output([sys.executable, script, SECONDS]))


def figure(key: str, *arguments: str, copies: int = 1) -> float:
    """The sum of one figure over copies of a command that run at once."""
    processes = [
        subprocess.Popen([*KIFUMILL, *arguments], stdout=subprocess.PIPE) for _ in range(copies)
    ]
    return sum(json.loads(process.communicate()[0])[key] for process in processes)


def compare(baseline: str, contenders: dict[str, Callable[[], float]]) -> None:
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    for name in contenders:
        rate = statistics.median(each[name] for each in rounds)
        ratios = sorted(each[name] / each[baseline] for each in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {rate:,.0f}/s, {statistics.median(ratios):.2f} x {baseline} ({spread})")


def search() -> None:
    def leaves(algorithm: str) -> Callable[[], float]:
        return lambda: figure("evals_per_second", *SEARCH, SECONDS, "--algorithm", algorithm)

    compare(
        "yardstick", {"yardstick": yardstick, "PUCT": leaves("puct"), "Gumbel": leaves("gumbel")}
    )


def scaling() -> None:
    def leaves(threads: int, copies: int) -> Callable[[], float]:
        command = [*SEARCH, SECONDS, "--threads", str(threads)]
        return lambda: figure("evals_per_wall_second", *command, copies=copies)

    compare(
        "one", {"one": leaves(1, 1), "two threads": leaves(2, 1), "two processes": leaves(1, 2)}
    )


def feed() -> None:
    feeding("onnxruntime", 10, 192)
    feeding("torch", 10, 192)


def swap() -> None:
    feeding("torch", 19, 256)


def feeding(backend: str, blocks: int, channels: int) -> None:
    settings = f"evaluator.backend={backend} network.blocks={blocks} network.channels={channels}"
    command = ["bench", "feed", "--json", "--seconds", "3", "--openings", str(ROOTS)]
    command += [word for setting in settings.split() for word in ("--set", setting)]
    rounds = [json.loads(subprocess.check_output([*KIFUMILL, *command])) for _ in range(ROUNDS)]
    print(rounds[0]["models"])
    for key, form in {"device_busy": ".1%", "batch_fill": ".1%", "longest_pause_ms": ".0f"}.items():
        low, *_, high = values = sorted(each[key] for each in rounds)
        print(f"  {key}: {statistics.median(values):{form}} ({low:{form}} to {high:{form}})")


def ingest() -> None:
    command = ["bench", "ingest", "--json", "--seconds", SECONDS]
    stored = {"ingest": lambda: figure("positions_per_second", *command)}
    compare("yardstick", {"yardstick": yardstick} | stored)


def relabel() -> None:
    """$GAMES may name a PSV or hcpe file of real games, whose leaves are then timed too."""

    def positions(*options: str) -> Callable[[], float]:
        command = ["bench", "relabel", "--json", "--seconds", SECONDS, *options]
        return lambda: figure("positions_per_second", *command)

    files = [ROOTS, *map(Path, os.environ.get("GAMES", "").split())]
    leaves = {
        f"leaves of {file.name}": positions("--leaves", "replace", "--positions", str(file))
        for file in files
    }
    compare("yardstick", {"yardstick": yardstick, "relabel": positions()} | leaves)


def shuffle() -> None:
    def records(*options: str) -> Callable[[], float]:
        return lambda: figure("records_per_second", "bench", "shuffle", "--json", *options)

    shuffles = {"plain": records(), "unique": records("--unique"), "average": records("--average")}
    compare("yardstick", {"yardstick": yardstick} | shuffles)


def convert() -> None:
    psv = {"hcpe to PSV": lambda: figure("positions_per_second", "bench", "convert", "--json")}
    compare("yardstick", {"yardstick": yardstick} | psv)


def book() -> None:
    written = {"book": lambda: figure("positions_per_cpu_second", "bench", "book", "--json")}
    compare("yardstick", {"yardstick": yardstick} | written)


def mate() -> None:
    """$MATES names files of SFENs, with spaces between. cshogi's DfPn gets the same limits."""
    import cshogi

    files = os.environ.get("MATES", str(ROOTS)).split()
    boards = [cshogi.Board(line) for file in files for line in Path(file).read_text().splitlines()]

    def peer() -> float:
        search = cshogi.DfPn()
        search.set_max_depth(31)
        search.set_max_search_node(100_000)
        began = time.process_time()
        for board in boards:
            search.search(board)
        return len(boards) / (time.process_time() - began)

    ours = ["bench", "mate", "--json", "--no-confirm", *files]
    compare("cshogi", {"cshogi": peer, "df-pn": lambda: figure("positions_per_second", *ours)})


def importing() -> None:
    psv = {"PSV": lambda: figure("positions_per_second", "bench", "import", "--json")}
    compare("yardstick", {"yardstick": yardstick} | psv)


def exporting() -> None:
    hcpe = {"to hcpe": lambda: figure("positions_per_second", "bench", "export", "--json")}
    compare("yardstick", {"yardstick": yardstick} | hcpe)


def window() -> None:
    filled = {"window": lambda: figure("samples_per_second", "bench", "window", "--json")}
    compare("yardstick", {"yardstick": yardstick} | filled)


def keep_up() -> None:
    """At gpu.toml's sizes, long enough for several checkpoints and models."""
    rate, config = statistics.median(yardstick() for _ in range(3)), ROOTS.parents[2] / "configs"
    rates = ["--device", str(0.6 * rate), "--arrivals", str(rate), "--seconds", "40"]
    subprocess.run([*KIFUMILL, "bench", "keep-up", config / "gpu.toml", *rates], check=True)


def memory() -> None:
    """The real worker's code with the stand-in network, which plays whole games in seconds."""
    settings = ["worker.games=1024", "search.simulations=64", "search.full_search_share=1"]
    settings += ["network.blocks=2", "network.channels=32"]
    overrides = [word for setting in settings for word in ("--set", setting)]
    command = [*KIFUMILL, "bench", "feed", "--seconds", "25", *overrides]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.2)
    print(f"1,024 games at 64 simulations: at most {peak / 2**20:,.0f} MB resident")


def start() -> None:
    """A game of one move is the first that a user can see of a move."""
    seconds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as run:
            game = ["--games", "1", "--set", "selfplay.max_plies=1"]
            started = time.perf_counter()
            subprocess.run(
                [*KIFUMILL, "generate", "--dir", run, *game], check=True, capture_output=True
            )
            seconds.append(time.perf_counter() - started)
    print(f"start to a first move, stored, and exit: {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    measures = {
        measure.__name__: measure
        for measure in (
            search,
            scaling,
            feed,
            swap,
            ingest,
            relabel,
            shuffle,
            convert,
            book,
            mate,
            importing,
            exporting,
            window,
            keep_up,
            memory,
            start,
        )
    }
    for name in sys.argv[1:] or measures:
        measures[name]()
