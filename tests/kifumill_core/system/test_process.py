"""Each way in which a child process can end. This file is the child's module too."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import (
    ChildCrashError,
    ChildError,
    ChildProcess,
    ChildTimeoutError,
    ask_child,
    serve,
)
from tests.delivery import wait_for

FINDS_US = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}


def work(order, model):
    print("a library's chatter", end="", flush=True)
    if order == "refuse":
        raise KifumillError("it is\nno good")
    if order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "hang":
        time.sleep(600)
    if order == "hold the GIL":
        helper = subprocess.Popen(["sleep", "600"])
        Path(model.decode()).write_text(f"{os.getpid()} {helper.pid}\n")
        ctypes.PyDLL(None).sleep(600)
    return np.frombuffer(model, np.uint8).reshape(2, -1)


def ask(order, **options):
    return ask_child("test_process", order, b"\1\2\3\4", np.ndarray, variables=FINDS_US, **options)


@pytest.mark.slow
def test_a_result_comes_back_apart_from_what_the_child_prints():
    assert ask("work").tolist() == [[1, 2], [3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "seconds", "kind", "message"),
    [
        ("refuse", 60, ChildError, "it is no good"),
        ("crash", 60, ChildCrashError, "Killed"),
        ("hang", 1, ChildTimeoutError, "it did not end in 1 s"),
    ],
)
def test_a_failure_says_what_kind_it_is(order, seconds, kind, message):
    with pytest.raises(ChildError) as caught:
        ask(order, seconds=seconds)
    assert (caught.type, str(caught.value)) == (kind, message)


@pytest.mark.slow
def test_a_child_that_holds_the_gil_dies_with_its_parent_and_so_do_its_own(tmp_path):
    (note := tmp_path / "pids").touch()
    child = ChildProcess("test_process", variables=FINDS_US)
    child.send("hold the GIL")
    child.send_bytes(bytes(note))
    wait_for(lambda: note.read_text().endswith("\n"))
    helper = psutil.Process(int(note.read_text().split()[1]))
    child.popen.stdin.close()  # as the parent's death does
    assert child.wait(10) == -signal.SIGKILL
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: helper.status() == psutil.STATUS_ZOMBIE)
    child.close()


def test_a_users_own_generator_py_is_not_taken_for_ours(monkeypatch, tmp_path):
    (tmp_path / "generator.py").write_text("raise SystemExit('the wrong one')")
    (tmp_path / "where.py").write_text(
        "import generator\n"
        "from kifumill_core.system.process import serve\n"
        "serve(int, lambda *_: generator.__file__)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert ask_child("where", 0, b"", str).endswith("generator/__init__.py")


if __name__ == "__main__":
    serve(str, work)
