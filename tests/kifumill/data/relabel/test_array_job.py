"""The Slurm array script, with stand-ins for the two commands that it runs."""

import os
import signal
import subprocess

import pytest

from tests.learning import wait_until


@pytest.fixture
def start(tmp_path, pytestconfig):
    for name, then in (("kifumill", 'eval "$THEN"'), ("scontrol", "")):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>calls\n{then}\n')
        (tmp_path / name).chmod(0o755)

    def start(then, least=0):
        task = {
            "JOB_ID": 77,
            "TASK_ID": 2,
            "TASK_MIN": least,
            "TASK_MAX": 3,
            "TASK_COUNT": 4 - least,
        }
        variables = {f"SLURM_ARRAY_{name}": str(value) for name, value in task.items()}
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "THEN": then}
        script = pytestconfig.rootpath / "scripts" / "slurm" / "relabel.sbatch"
        return subprocess.Popen(["bash", script, "a.psv"], cwd=tmp_path, env=variables)

    return start


def test_a_task_does_its_part_and_passes_on_the_status(start, tmp_path):
    assert start("exit 1").wait() == 1
    assert (tmp_path / "calls").read_text() == "kifumill relabel --gpu 0 --part 2/4 a.psv\n"


def test_a_task_near_its_time_limit_requeues_itself(start, tmp_path):
    task = start("sleep 0.2; touch ready; exec sleep 60")
    wait_until((tmp_path / "ready").exists)
    task.send_signal(signal.SIGUSR1)
    assert task.wait(30) == 0
    assert (tmp_path / "calls").read_text().endswith("scontrol requeue 77_2\n")


def test_a_piece_of_an_array_is_refused_as_it_would_share_out_the_work_differently(start, tmp_path):
    assert start("", least=2).wait() == 2
    assert not (tmp_path / "calls").exists()
