"""`learner.sbatch` with the real torchrun, and stand-ins for Slurm's commands and for the ranks."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.learning import needs_torch

STAND_INS = {
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@"; fi',
    "srun": 'while [[ $1 == --* ]]; do shift; done; echo $$ > task; exec "$@"',
    # As with some of Slurm's settings, the task's children get the signal too.
    "scancel": "kill -TERM $(cat task); pkill -TERM --parent $(cat task)",
    "kifumill": f'''exec "{sys.executable}" -c "if True:
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.write(1, b'ready\\\\n')
        if all(signal.sigtimedwait([signal.SIGTERM], 60) for _ in range(2)):
            os.write(1, b'saved\\\\n')"''',
}


@pytest.mark.slow
@needs_torch
def test_the_ranks_are_told_to_stop_and_torchrun_sets_them_no_deadline(pytestconfig, tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = next(number for number in range(10_000) if is_free(20_000 + number))
    variables = {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": str(job),
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_NODEID": "0",
        "SLURM_GPUS_ON_NODE": "2",
    }
    with subprocess.Popen(
        ["bash", pytestconfig.rootpath / "scripts" / "slurm" / "learner.sbatch"],
        cwd=tmp_path,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as script:
        started = [script.stdout.readline() for _ in range(2)]
        script.send_signal(signal.SIGUSR1)
        output, errors = script.communicate()
    assert started == ["ready\n"] * 2, errors
    assert output.splitlines() == ["saved", "saved", f"requeue {job}"]
    assert "closing signal" not in errors  # torchrun's own, which starts its 30 s


def is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
