"""Each way in which a child process can end. This file is the child's module too."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from kifumill_core.system.child import (
    ChildCrashError,
    ChildError,
    ChildTimeoutError,
    ask_child,
    serve,
)
from kifumill_core.system.errors import KifumillError


def work(order, model):
    print("a library's chatter", end="", flush=True)
    if order == "refuse":
        raise KifumillError("it is\nno good")
    if order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "hang":
        time.sleep(600)
    return np.frombuffer(model, np.uint8).reshape(2, -1)


def ask(order, **options):
    variables = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    return ask_child("test_child", order, b"\1\2\3\4", np.ndarray, variables=variables, **options)


def test_a_result_comes_back_apart_from_what_the_child_prints():
    assert ask("work").tolist() == [[1, 2], [3, 4]]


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


if __name__ == "__main__":
    serve(str, work)
