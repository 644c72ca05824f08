"""Two nodes are two host names. A lock that is local to its node is a file of its own."""

import errno
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from kifumill_core.run import lock_check
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.lock_check import Witness, check_locks
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked
from tests.learning import wait_until

SAMPLE = Path(__file__).parents[2] / "data/formats/witness-1.json"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lock_check, "BEAT_SECONDS", 0.02)
    return RunFolder.create(tmp_path / "run")


@pytest.fixture
def trainer_on(run, monkeypatch):
    def witness(host, local_locks=False):
        with monkeypatch.context() as patch:
            patch.setattr(lock_check.socket, "gethostname", lambda: host)
            if local_locks:
                patch.setattr(lock_check, "_lock_path", lambda run: run.path / f"{host}.lock")
            return Witness(run)

    return witness


def test_locks_that_hold_pass_with_no_wait(run, trainer_on, monkeypatch):
    monkeypatch.setattr(lock_check.time, "sleep", pytest.fail)
    check_locks(run)
    with trainer_on("node1").testifying():
        check_locks(run)
    check_locks(run)


def test_a_lock_that_is_local_to_its_node_is_found_out(run, trainer_on, monkeypatch):
    monkeypatch.setattr(lock_check, "_BEATS_AWAITED", 5000)
    refusal = pytest.raises(KifumillError, match=r"do not hold across nodes.* on node1 .*`flock`")
    with trainer_on("node1", local_locks=True).testifying(), refusal:
        check_locks(run)


def test_a_folder_that_is_restored_under_its_trainer_proves_nothing(run, trainer_on):
    with trainer_on("node1").testifying():
        for _ in range(5):
            (run.path / "witness.lock").unlink()
            check_locks(run)
            wait_until(lambda: is_locked(run.path / "witness.lock"))
        with pytest.raises(KifumillError, match="already running"), trainer_on("b").testifying():
            pass


def test_a_killed_trainer_on_another_node_proves_nothing(run):
    shutil.copy(SAMPLE, run.status / "witness.json")
    assert lock_check._read_beat(run).host == "node1"
    check_locks(run)


def test_of_two_trainers_that_both_got_the_lock_one_gives_way(run, trainer_on):
    first, second = (trainer_on(host, local_locks=True) for host in ("node1", "node2"))
    with first.testifying(), second.testifying():
        wait_until(lambda: first.fault or second.fault)
        threading.Event().wait(10 * lock_check.BEAT_SECONDS)
    assert bool(first.fault) != bool(second.fault)


def test_a_file_system_without_locks_is_named(run, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(lock_check.fcntl, "flock", flock)
    with pytest.raises(KifumillError, match="has no locks"):
        check_locks(run)


@pytest.mark.parametrize(
    ("options", "warns"),
    [("rw,localflock", True), ("rw,local_lock=all", True), ("rw,flock,local_lock=none", False)],
)
def test_the_options_of_the_runs_own_mount_are_read(run, monkeypatch, caplog, options, warns):
    mounts = {"/": "rw,nolock", str(run.path.resolve().parent): options, "/other": "nolock"}
    listed = [SimpleNamespace(mountpoint=point, opts=opts) for point, opts in mounts.items()]
    monkeypatch.setattr(lock_check.psutil, "disk_partitions", lambda all: listed)
    check_locks(run)
    assert ("hold on one node only" in caplog.text) == warns
