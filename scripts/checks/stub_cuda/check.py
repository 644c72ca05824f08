"""Checks every GPU path on two stub GPUs, at the sizes of the shipped configs: `make stub-check`.

python check.py [WORD]...    only the checks whose names hold every word

It fails on a crash, float64 on the device, a convolution without tensor cores, a copy from pageable
memory, work on the wrong GPU, and more launches or syncs than the budgets below. The stubs compute
nothing, so it shows neither numerics nor speed.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from run import HERE, stub_environment

from kifumill.monitor.status import read_status
from kifumill.ratings.history import read_ratings
from kifumill_core.run.folder import RunFolder

CONFIGS = HERE.parents[2] / "configs"
ANY_ANSWERS = ["evaluator.max_policy_kl=10", "evaluator.max_value_error=1"]  # all are zeros
LSTM = "network.history_units=64"
SHORT_RUN = """
    search.simulations=2 selfplay.max_plies=12 learner.start_positions=4096 learner.publish_steps=3
    learner.validation_samples=1024 rating.interval_seconds=1 rating.share=1 rating.simulations=2
"""
"""Short games and an early model. The network and every batch keep their sizes."""
RUN_SECONDS = 600


class Budget(NamedTuple):
    """For one step, batch or swap. A CUDA graph counts as one launch, and its kernels apart."""

    launches: int
    syncs: int
    in_graph: int = 0


BUDGETS = {
    "learner gpu.toml": Budget(733, 0),
    "learner cluster.toml": Budget(1237, 0),
    f"learner gpu.toml {LSTM}": Budget(1591, 0),
    "learner gpu.toml learner.backend=torch": Budget(522, 0),
    "learner cluster.toml learner.backend=torch": Budget(849, 0),
    f"learner gpu.toml learner.backend=torch {LSTM}": Budget(1300, 0),
    "evaluator gpu.toml": Budget(87, 2),
    "evaluator cluster.toml": Budget(142, 2),
    "evaluator gpu.toml evaluator.precision=tf32": Budget(104, 2),
    f"evaluator gpu.toml {LSTM}": Budget(100, 3),
    "evaluator gpu.toml evaluator.backend=torch": Budget(1, 1, 63),
    "evaluator cluster.toml evaluator.backend=torch": Budget(1, 1, 101),
    "evaluator gpu.toml evaluator.backend=torch evaluator.precision=tf32": Budget(1, 1, 61),
    f"evaluator gpu.toml evaluator.backend=torch {LSTM}": Budget(1, 1, 272),
    "evaluator gpu.toml evaluator.backend=chainer": Budget(129, 1),
    "evaluator cluster.toml evaluator.backend=chainer": Budget(221, 1),
    "swap gpu.toml": Budget(284, 154),
    "swap cluster.toml": Budget(467, 259),
    "swap cluster.toml evaluator.backend=torch": Budget(1, 3, 101),
}


class Event(NamedTuple):
    """A line of the trace."""

    process: str
    gpu: str
    what: str


Trace = list[Event]
Environment = dict[str, str]


class CheckFailed(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckFailed(fault)


def read_trace(environment: Environment) -> Trace:
    with Path(environment["STUB_CUDA_TRACE"]).open(errors="replace") as lines:
        return [Event(*line.rstrip().split(" ", 2)) for line in lines]


def between(trace: Trace, first: str, last: str) -> Trace:
    start = next((index for index, event in enumerate(trace) if event.what == first), len(trace))
    end = next((index for index in range(start + 1, len(trace)) if trace[index].what == last), 0)
    return trace[start:end]


def count(trace: Trace, pattern: str) -> int:
    return sum(map(bool, map(re.compile(pattern).match, (event.what for event in trace))))


def check_kernels(trace: Trace) -> None:
    require(not count(trace, "launch .*float64"), "it computes in float64")
    plain = count(trace, "launch convolution plain")
    require(not plain, f"{plain} convolutions ran without tensor cores")


def gpus_by_process(trace: Trace) -> dict[str, set[str]]:
    gpus = defaultdict(set)
    for event in trace:
        if event.what.startswith(("malloc", "launch", "copy")):
            gpus[event.process].add(event.gpu)
    return gpus


def probe(name: str, budget: Budget, environment: Environment, scratch: Path) -> str:
    kind, config, *settings = name.split()
    command = [sys.executable, HERE / "probe.py", kind, CONFIGS / config, *settings, *ANY_ANSWERS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"it ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    trace = read_trace(environment)
    require(list(gpus_by_process(trace).values()) == [{"gpu1"}], "it used a GPU other than 1")
    step = between(trace, "call mark", "call mark")
    graph = between(trace, "capture begins", "capture ends")
    check_kernels(step + graph)
    if kind != "swap":
        require(not count(step + graph, "copy .* pageable"), "it copies from or to pageable memory")
    found = Budget(
        count(step, "launch"),
        count(step, "synchronize|copy .* blocking"),
        count(graph, "launch"),
    )
    require(found.launches, "nothing was launched")
    require(all(map(int.__le__, found, budget)), f"it took {found}, over {budget}")
    counts = [f"{n} {key.replace('_', ' ')}" for key, n in found._asdict().items()]
    return ", ".join([*counts, *done.stdout.splitlines()])


def whole_loop(backend: str, environment: Environment, scratch: Path) -> str:
    """Until both workers play the learner's model, and that has a rating."""
    settings = [*SHORT_RUN.split(), *ANY_ANSWERS, f"evaluator.backend={backend}"]
    settings += ["learner.backend=torch"] * (backend == "torch")
    run, log = RunFolder.create(scratch / "run"), scratch / "run.log"
    command = [sys.executable, "-P", "-m", "kifumill", "run", CONFIGS / "gpu.toml", "--gpus", "0,1"]
    command += ["--dir", run.path, *(word for each in settings for word in ("--set", each))]
    environment["STUB_CUDA_WAIT_MICROSECONDS"] = "20000"  # or play leaves the learner no CPU
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    deadline, whole = time.monotonic() + RUN_SECONDS, False
    try:
        while not whole and process.poll() is None and time.monotonic() < deadline:
            time.sleep(1)
            status = read_status(run)
            swapped = [report for report in status.playing if report.generation > 0]
            whole = len(swapped) == 2 and bool(read_ratings(run))
            require("Traceback" not in log.read_text(), f"it crashed:\n{log.read_text()[-2000:]}")
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
    require(whole and process.returncode == 0, f"it did not run whole:\n{log.read_text()[-2000:]}")
    require(all(each.device.endswith("fp16") for each in swapped), "play is not in fp16")
    trace = read_trace(environment)
    if backend != "torch":  # that times every kernel, plain ones too, before it chooses
        check_kernels(trace)
    used = sorted(map(sorted, gpus_by_process(trace).values()))
    require(used == [["gpu0"]] * 3 + [["gpu1"]], f"two workers, a learner and a rater used {used}")
    return f"{status.games:,} games, {status.learner.step} steps, model {status.generation} in play"


def checks() -> Iterator[tuple[str, Callable[[Environment, Path], str]]]:
    for name, budget in BUDGETS.items():
        yield name, partial(probe, name, budget)
    for backend in ("onnxruntime", "torch"):
        yield f"loop gpu.toml --gpus 0,1 evaluator.backend={backend}", partial(whole_loop, backend)


def main(words: list[str]) -> int:
    chosen = [(name, check) for name, check in checks() if all(word in name for word in words)]
    failures = 0
    with stub_environment() as stubs:
        for name, check in chosen:
            with tempfile.TemporaryDirectory(prefix="kifumill-stub-") as scratch:
                environment = stubs | {"STUB_CUDA_TRACE": os.fspath(Path(scratch, "trace"))}
                try:
                    print(f"ok      {name}: {check(environment, Path(scratch))}", flush=True)
                except CheckFailed as fault:
                    print(f"FAILED  {name}: {fault}", flush=True)
                    failures += 1
    print(f"{len(chosen) - failures} passed, {failures} failed")
    return int(failures > 0 or not chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
