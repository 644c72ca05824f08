"""Builds a TensorRT engine in a child process, since a build takes minutes under the GIL.

The child leaves the engine on disk, where the worker's own session finds it.
"""

from generator.evaluators.onnx.providers import (
    CUDA,
    TENSORRT,
    Providers,
    device_session,
    require_libraries,
)
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import ChildError, ask_child, serve


def build_in_child(model: bytes, providers: Providers) -> None:
    """Create a session for a checked model and drop it. Other threads run meanwhile."""
    # TensorRT has no option against TF32. The variable counts at the build, and must reach no
    # other process: it would turn TF32 off for a learner too.
    exact = dict(providers).get(CUDA, {}).get("use_tf32") == "0"
    variables = {"NVIDIA_TF32_OVERRIDE": "0"} if exact else {}
    try:
        ask_child(__name__, providers, model, type(None), variables=variables)
    except ChildError as error:
        raise KifumillError(
            f'the TensorRT build failed ({error}): set evaluator.backend = "onnxruntime"'
        ) from None


def _build(providers: Providers, model: bytes) -> None:
    if providers[0][0] == TENSORRT:
        require_libraries(tensorrt=True)
    device_session(model, providers)


if __name__ == "__main__":
    serve(Providers, _build)
