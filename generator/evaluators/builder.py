"""Builds a TensorRT engine in a child process.

ONNX Runtime holds the GIL while it creates a session, and a build takes minutes. On a thread it
would stop play. The child leaves the engine on disk, where the worker's own session finds it.
"""

import ctypes
import os
import signal
import subprocess
import sys

import msgspec
import onnx

from generator.evaluators.providers import TENSORRT, Providers, device_session, require_libraries
from kifumill_core.errors import KifumillError

_SET_PARENT_DEATH_SIGNAL = 1


class _Order(msgspec.Struct):
    parent: int
    model: bytes
    providers: Providers


def build_in_child(model: bytes, providers: Providers) -> None:
    """Create a session for a checked model and drop it. Other threads run meanwhile."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.msgpack.encode(_Order(os.getpid(), model, providers)),
        capture_output=True,
        check=False,
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit status {child.returncode}"
        raise KifumillError(
            f'the TensorRT build failed ({cause}): set evaluator.backend = "onnxruntime"'
        )


def _serve() -> None:
    if sys.platform == "linux":  # a watching thread would never get the GIL
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Order)
    if os.getppid() != order.parent:
        return
    try:
        if order.providers[0][0] == TENSORRT:
            require_libraries(tensorrt=True)
        device_session(onnx.ModelProto.FromString(order.model), order.providers)
    except KifumillError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve()
