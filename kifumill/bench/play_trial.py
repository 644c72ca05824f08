"""Runs `kifumill run` for a spell in a scratch folder, and watches it as `status` would."""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from generator.selfplay.rate_meter import WINDOW_SECONDS
from kifumill.bench.check_report import PlayTrial
from kifumill.monitor.status import read_status
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.worker_report import WorkerReport
from kifumill_core.store.verify import Verifier
from kifumill_core.system.cuda import bus_id
from kifumill_core.system.errors import KifumillError

START_SECONDS = 90.0
STOP_SECONDS = 30.0
_POLL_SECONDS = 1.0


def play_trial(
    config: Path | None, overrides: Sequence[str], gpu: int, seconds: float
) -> PlayTrial:
    """`seconds` count from when play begins. Raises if the run fails, with the end of its log."""
    with tempfile.TemporaryDirectory(prefix="kifumill-check-") as scratch:
        run, log = RunFolder.create(Path(scratch, "run")), Path(scratch, "log")
        command = [sys.executable, "-P", "-m", "kifumill", "run", *([str(config)] * bool(config))]
        command += ["--dir", str(run.path), "--gpus", str(gpu)]
        command += [word for setting in overrides for word in ("--set", setting)]
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            reports, utilisations = _watch(run, process, gpu, seconds)
        finally:
            _stop(process)
        printed = log.read_text(errors="replace")
        if process.returncode or not reports or "Traceback" in printed:
            cause = " | ".join(printed.strip().splitlines()[-8:])
            fault = "it failed" if reports else f"it did not play within {START_SECONDS:.0f} s"
            raise KifumillError(f"{fault}, and ended with status {process.returncode}: {cause}")
        if problem := next(Verifier(run).problems(), None):
            raise KifumillError(f"its games are damaged: {problem.reason}")
        status = read_status(run)
    return PlayTrial(
        device=reports[-1].device,
        seconds=seconds,
        evals_per_second=statistics.median(each.evaluations_per_second for each in reports),
        batch_fill=statistics.median(each.batch_fill for each in reports),
        device_busy=statistics.median(each.device_busy for each in reports),
        gpu_utilisation=statistics.fmean(utilisations) if utilisations else None,
        games=status.games,
        steps=status.learner.step if status.learner else 0,
        generation=reports[-1].generation,
    )


def _watch(
    run: RunFolder, process: "subprocess.Popen[bytes]", gpu: int, seconds: float
) -> tuple[list[WorkerReport], list[float]]:
    """The worker's reports and the GPU's utilisation, once its rates no longer cover its start."""
    reports, utilisations = [], []
    end, settled = time.monotonic() + START_SECONDS, None
    while process.poll() is None and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        playing, now = read_status(run).playing, time.monotonic()
        if playing and settled is None:
            end, settled = now + seconds, now + min(WINDOW_SECONDS, seconds / 2)
        if settled is not None and now >= settled:
            reports += playing
            utilisations += _utilisation(gpu)
    return reports, utilisations


def _utilisation(gpu: int) -> list[float]:
    """One reading, or none where `nvidia-smi` gives none."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if gpu >= 0:
            query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
            command = ["nvidia-smi", f"--id={bus_id(gpu)}", *query]
            return [float(subprocess.check_output(command, timeout=5)) / 100]
    return []


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
