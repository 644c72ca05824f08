"""Checks every GPU path on two stub GPUs, at the sizes of the shipped configs: `make stub-check`.

python check.py [WORD]...    only the checks whose names hold every word

It fails on a crash, float64 on the device, a convolution without tensor cores, a copy from pageable
memory, a context on the wrong GPU, a wait that spins, a session that two lanes share, memory or
streams that grow from one rating to the next, a learner that mishandles a small card, and more
launches, syncs or memory than the budgets below. The stubs compute nothing, so it shows neither
numerics nor speed.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from events import CheckFailed, Environment
from loop import whole_loop
from paths import Budget, leaves_nothing, refuses, splits, within_budget
from run import stub_environment

from kifumill_core.system.cores import usable_cores
from kifumill_core.system.cuda import installed_cuda

Check = Callable[[str, Environment, Path], str]
"""Given its name and a scratch folder, it says what it found or raises `CheckFailed`."""

ONNX, CHAINER = "evaluator.backend=onnxruntime", "evaluator.backend=chainer"
TRITON, FUSED, PLAIN = (
    f"evaluator.backend=torch evaluator.convolutions={kind}"
    for kind in ("triton", "fused", "plain")
)
LSTM, TF32 = "network.history_units=64", "evaluator.precision=tf32"
RESIDUAL, ATTENTION = "network.block=residual", "network.block=attention"
MOST_AT_ONCE = 4

RESIDUAL_BUDGETS = {
    "learner gpu.toml learner.backend=chainer": Budget(719, 0, gigabytes=5),
    "learner cluster.toml learner.backend=chainer": Budget(1205, 0, gigabytes=11),
    f"learner gpu.toml learner.backend=chainer {LSTM}": Budget(1577, 0, gigabytes=5),
    "learner gpu.toml learner.backend=torch": Budget(530, 0, gigabytes=2.5),
    "learner cluster.toml learner.backend=torch": Budget(858, 0, gigabytes=5),
    f"learner gpu.toml learner.backend=torch {LSTM}": Budget(1308, 0, gigabytes=2.5),
    f"evaluator gpu.toml {ONNX}": Budget(85, 2),
    f"evaluator cluster.toml {ONNX}": Budget(140, 2),
    f"evaluator gpu.toml {ONNX} {TF32}": Budget(102, 2),
    # ONNX Runtime waits for the LSTM's lengths on an event of its own, which spins.
    f"evaluator gpu.toml {ONNX} {LSTM}": Budget(97, 3, spins=1),
    f"evaluator gpu.toml {TRITON}": Budget(1, 1, 56),
    f"evaluator cluster.toml {TRITON}": Budget(1, 1, 89),
    f"evaluator gpu.toml {PLAIN}": Budget(1, 1, 118),
    f"evaluator gpu.toml {FUSED}": Budget(1, 1, 95),
    f"evaluator cluster.toml {FUSED}": Budget(1, 1, 156),
    f"evaluator gpu.toml {FUSED} {TF32}": Budget(1, 1, 93),
    f"evaluator gpu.toml {FUSED} {LSTM}": Budget(1, 1, 304),
    f"evaluator gpu.toml {CHAINER}": Budget(130, 1),
    f"evaluator cluster.toml {CHAINER}": Budget(222, 1),
    f"swap gpu.toml {ONNX}": Budget(302, 302),
    f"swap cluster.toml {ONNX}": Budget(503, 512),
    f"swap cluster.toml {FUSED}": Budget(1, 3, 156),
}
ATTENTION_BUDGETS = {
    "learner gpu.toml learner.backend=chainer": Budget(1479, 0, gigabytes=16.5),
    "learner cluster.toml learner.backend=chainer": Budget(2541, 0, gigabytes=39),
    "learner gpu.toml learner.backend=torch": Budget(1112, 0, gigabytes=7.5),
    f"evaluator gpu.toml {ONNX}": Budget(196, 2),
    f"evaluator gpu.toml {TRITON}": Budget(1, 1, 177),
    f"evaluator gpu.toml {FUSED}": Budget(1, 1, 256),
    f"evaluator gpu.toml {CHAINER}": Budget(352, 1),
}
BUDGETS = {
    f"{name} {block}": budget
    for block, budgets in ((RESIDUAL, RESIDUAL_BUDGETS), (ATTENTION, ATTENTION_BUDGETS))
    for name, budget in budgets.items()
}
CHECKS: dict[str, Check] = {
    **{name: partial(within_budget, budget) for name, budget in BUDGETS.items()},
    **{f"ratings cpu.toml {backend}": leaves_nothing for backend in (ONNX, FUSED, CHAINER)},
    **{f"small-card gpu.toml learner.backend={name}": splits for name in ("chainer", "torch")},
    **{f"full-card gpu.toml learner.backend={name}": refuses for name in ("chainer", "torch")},
    f"loop gpu.toml {ONNX} learner.backend=chainer": whole_loop,
    f"loop gpu.toml {TRITON} learner.backend=torch": whole_loop,
    "loop gpu.toml evaluator.backend=auto": whole_loop,
}


def passes(name: str, stubs: Environment) -> bool:
    """Run one check, and print its verdict."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="kifumill-stub-") as scratch:
        environment = stubs | {"STUB_CUDA_TRACE": os.fspath(Path(scratch, "trace"))}
        try:
            passed, found = True, CHECKS[name](name, environment, Path(scratch))
        except CheckFailed as fault:
            passed, found = False, str(fault)
    verdict, seconds = "ok" if passed else "FAILED", time.monotonic() - started
    print(f"{verdict:6} {seconds:4.0f} s  {name}: {found}\n", end="", flush=True)
    return passed


def main(words: list[str]) -> int:
    chosen = [name for name in CHECKS if all(word in name for word in words)]
    # A swap times a pause, and the loop takes every core.
    alone = [name for name in chosen if name.startswith(("swap", "loop"))]
    with stub_environment() as stubs, ThreadPoolExecutor(min(usable_cores(), MOST_AT_ONCE)) as pool:
        run = partial(passes, stubs=stubs)
        verdicts = list(pool.map(run, [name for name in chosen if name not in alone]))
        verdicts += map(run, alone)
    print(f"CUDA {installed_cuda()}: {sum(verdicts)} passed, {verdicts.count(False)} failed")
    return int(not chosen or not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
