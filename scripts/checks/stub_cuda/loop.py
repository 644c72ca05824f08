"""The check of the whole loop: `kifumill run configs/gpu.toml --gpus 0,1`."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from events import Environment, check_kernels, commands, gpu_by_process, read_trace, require
from paths import ANY_ANSWERS, CONFIGS

from generator.evaluators.choice.trial import CHILD as TRIAL
from kifumill.monitor.status import read_status
from kifumill_core.jit.cache import cache_root
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.ratings import read_ratings

SHORT_RUN = """
    search.simulations=2 selfplay.max_plies=12 learner.start_positions=4096 learner.publish_steps=3
    learner.validation_samples=1024 rating.interval_seconds=1 rating.share=1 rating.simulations=2
"""
"""Short games and an early model. The network and every batch keep their sizes."""
RUN_SECONDS = 900
CANDIDATES = 5
"""ONNX Runtime, Chainer, and PyTorch with each kind of convolution."""


def whole_loop(name: str, environment: Environment, scratch: Path) -> str:
    """Until both workers play the learner's model, and that has a rating."""
    _, config, *settings = name.split()
    settings += [*SHORT_RUN.split(), *ANY_ANSWERS]
    run, log = RunFolder.create(scratch / "run"), scratch / "run.log"
    command = [sys.executable, "-P", "-m", "kifumill", "run", CONFIGS / config, "--gpus", "0,1"]
    command += ["--dir", run.path, *(word for each in settings for word in ("--set", each))]
    environment["STUB_CUDA_WAIT_MICROSECONDS"] = "100000"  # or play leaves the learner no CPU
    environment["KIFUMILL_CACHE"] = str(_cache_without_verdicts(scratch / "cache"))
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
    require("passing over" not in log.read_text(), f"a trial failed:\n{log.read_text()[:3000]}")
    (device,) = (each.device for each in swapped if "GPU 1" in each.device)
    require(device.endswith("fp16") or "Chainer" in device, f"play is not in fp16: {device}")
    trace = read_trace(environment)
    if (
        "backend=onnxruntime" in name
    ):  # PyTorch times every kernel, plain ones too, before it chooses
        check_kernels(trace)
    trials = {process for process, command in commands(trace).items() if TRIAL in command}
    wanted = CANDIDATES * ("evaluator.backend=auto" in name)
    require(len(trials) == wanted, f"it held {len(trials)} trials, and not {wanted}")
    used = sorted(gpu for process, gpu in gpu_by_process(trace).items() if process not in trials)
    require(used == ["gpu0"] * 3 + ["gpu1"], f"two workers, a learner and a rater used {used}")
    return f"{status.games:,} games, {status.learner.step} steps, on {device}"


def _cache_without_verdicts(folder: Path) -> Path:
    """So that the trials are held every time, while the kernels are not compiled again."""
    folder.mkdir()
    for entry in cache_root().iterdir():
        if entry.name != "verdicts":
            (folder / entry.name).symlink_to(entry)
    return folder
