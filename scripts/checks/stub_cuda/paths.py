"""The checks of one GPU path at a time. Most run `probe.py`, and read its trace."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from events import (
    CheckFailed,
    Environment,
    Trace,
    between,
    check_kernels,
    count,
    gpu_by_process,
    live_streams,
    peak_memory,
    read_trace,
    require,
)
from run import HERE

from kifumill_core.config.loading import load_config
from kifumill_core.network.description import describe
from kifumill_core.network.layers import Attention, Convolution, Layer
from kifumill_core.run.folder import RunFolder

CONFIGS = HERE.parents[2] / "configs"
ANY_ANSWERS = ["evaluator.max_policy_kl=10", "evaluator.max_value_error=1"]  # all are zeros
GB = 10**9
SMALL_CARD_MB, FULL_CARD_MB = 2000, 100
REFUSAL_SECONDS = 600


class Budget(NamedTuple):
    """For one step, batch or swap. A CUDA graph counts as one launch, and its kernels apart."""

    launches: int
    syncs: int
    in_graph: int = 0
    spins: int = 0
    """Of a batch's syncs, those that keep a core busy."""
    gigabytes: float = 80
    """The most that the whole process may hold on its GPU."""


def within_budget(budget: Budget, name: str, environment: Environment, scratch: Path) -> str:
    """One step, batch or swap."""
    trace, done = _probe(name, environment)
    step = between(trace, "call mark", "call mark")
    graph = between(trace, "capture begins", "capture ends")
    check_kernels(step + graph)
    if not name.startswith("swap"):
        require(not count(step + graph, "copy .* pageable"), "it copies from or to pageable memory")
    if name.startswith("evaluator"):
        gates = sum(isinstance(layer, Attention) for layer in _layers(name))
        sigmoids = count(step, "launch .*half.*OP_Sigmoid")
        require(sigmoids <= gates, "it takes the value's sigmoid in fp16")
    if name.startswith("evaluator") and "convolutions=fused" in name:
        # cuDNN's ReLU turns NaN into 0, so the convolutions' inputs must be summed to find one.
        sums, layers = count(graph, "launch .*reduce_kernel"), count(graph, "launch convolution")
        layers -= sum(isinstance(each, Convolution) and not each.relu for each in _layers(name))
        require(2 * sums > layers, f"{sums} sums watch {layers} convolutions for an overflow")
    found = Budget(
        count(step, "launch"),
        count(step, "synchronize|copy .* blocking"),
        count(graph, "launch"),
        count(step, "synchronize spinning") if name.startswith("evaluator") else 0,
        peak_memory(trace) / GB,
    )
    require(found.launches, "nothing was launched")
    within = all(took <= most for took, most in zip(found, budget, strict=True))
    require(within, f"it took {found}, over {budget}")
    counts = f"{found.launches} launches, {found.syncs} syncs, {found.in_graph} in graph"
    return ", ".join([counts, f"{found.gigabytes:.2f} GB", *done.stdout.splitlines()])


def leaves_nothing(name: str, environment: Environment, scratch: Path) -> str:
    """The later ratings take no more memory or streams than the first two did."""
    trace, _ = _probe(name, environment)
    ends = [index for index, event in enumerate(trace) if event.what == "call mark"]
    memory = [peak_memory(trace[:end]) for end in ends]
    streams = [live_streams(trace[:end]) for end in ends]
    require(len(ends) > 2 and memory[0], "it took no memory")
    found = f"{[round(each / 1e6) for each in memory]} MB, {streams} streams"
    require(memory[-1] <= memory[1] and streams[-1] <= streams[1], f"it grows: {found}")
    return found


def splits(name: str, environment: Environment, scratch: Path) -> str:
    """On a small card a learner takes its steps in pieces, and leaves room for the others."""
    environment["STUB_CUDA_MEMORY_MB"] = str(SMALL_CARD_MB)
    trace, done = _probe(name, environment)
    pieces = re.findall(r"split into (\d+) pieces", done.stderr)
    require(len(pieces) == 1, f"it should say once that it splits:\n{done.stderr[-2000:]}")
    step, peak = between(trace, "call mark", "call mark"), peak_memory(trace)
    require(count(step, "launch") and not count(step, "refused"), "its steps still do not fit")
    require(peak <= (SMALL_CARD_MB << 20) * 0.6, f"it took {peak / GB:.2f} GB, and left too little")
    return f"{pieces[0]} pieces, {peak / GB:.2f} GB"


def refuses(name: str, environment: Environment, scratch: Path) -> str:
    """With no room at all, `kifumill learner` ends with one line before any game has come."""
    _, config, setting = name.split()
    environment["STUB_CUDA_MEMORY_MB"] = str(FULL_CARD_MB)
    command = [sys.executable, "-P", "-m", "kifumill", "learner", CONFIGS / config, "--gpus", "1"]
    command += ["--dir", RunFolder.create(scratch / "run").path, "--set", setting]
    try:
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
            timeout=REFUSAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CheckFailed("it went on to wait for games") from None
    lines = [line for line in done.stderr.splitlines() if "compil" not in line]
    in_one_line = len(lines) == 1 and "out of memory" in lines[0]
    require(done.returncode == 2 and in_one_line, f"status {done.returncode}:\n{done.stderr}")
    return lines[0]


def _layers(name: str) -> list[Layer]:
    _, config, *settings = name.split()
    return describe(load_config(CONFIGS / config, settings).network).layers


def _probe(name: str, environment: Environment) -> tuple[Trace, subprocess.CompletedProcess[str]]:
    kind, config, *settings = name.split()
    command = [sys.executable, HERE / "probe.py", kind, CONFIGS / config, *settings, *ANY_ANSWERS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"it ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    trace = read_trace(environment)
    require(list(gpu_by_process(trace).values()) == ["gpu1"], "it used a GPU other than 1")
    require("[W:onnxruntime" not in done.stderr, f"it printed warnings:\n{done.stderr[-2000:]}")
    require("runs unfused" not in done.stderr, f"a kernel was refused:\n{done.stderr[-2000:]}")
    return trace, done
