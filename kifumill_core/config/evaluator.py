"""How a worker runs the network. Each worker has its own."""

from typing import Annotated, Literal

from kifumill_core.config.section import Section, doc

Backend = Literal["auto", "numba", "onnxruntime", "tensorrt", "chainer", "torch"]
Precision = Literal["auto", "fp32", "tf32", "fp16", "int16", "int8"]
Convolutions = Literal["auto", "triton", "fused", "plain"]
_INTEGER_BACKENDS = {"int8": ("onnxruntime", "torch"), "int16": ("numba",)}


class EvaluatorSettings(Section, frozen=True, kw_only=True):
    """`[evaluator]`: what runs the network for the search."""

    backend: Annotated[
        Backend, doc("What runs the network. auto: the fastest here that gives right answers.")
    ] = "auto"
    precision: Annotated[
        Precision, doc("auto is fp16 on a GPU, and on the CPU the back end's fastest.")
    ] = "auto"
    convolutions: Annotated[
        Convolutions, doc("How PyTorch convolves on a GPU. auto: the fastest that is right.")
    ] = "auto"
    max_policy_kl: Annotated[
        float,
        doc("A model falls back from integers or fp16 if its mean KL is larger.", ge=0, le=10),
    ] = 0.01
    max_value_error: Annotated[
        float, doc("It also falls back if its values move more, on average.", ge=0, le=1)
    ] = 0.01
    cpu_threads: Annotated[
        int, doc("Threads that ONNX Runtime or PyTorch evaluates with on the CPU.", ge=1, le=1024)
    ] = 1
    cudnn: Annotated[bool, doc("Whether the Chainer back end uses cuDNN when it is there.")] = True
    engine_cache_mb: Annotated[
        int, doc("Disk for TensorRT engines. The least recently used go first.", ge=0, le=2**20)
    ] = 2048

    def __post_init__(self) -> None:
        """Refuses pairs that no device has, before a run starts or any back end is imported."""
        needed = _INTEGER_BACKENDS.get(self.precision, (self.backend,))
        if self.backend not in ("auto", *needed):
            names = " or ".join(f'"{name}"' for name in needed)
            raise ValueError(
                f'precision "{self.precision}" needs backend {names}, not "{self.backend}"'
            )
        if self.backend == "numba" and self.precision not in ("auto", "int16"):
            raise ValueError(f'backend "numba" has precision "int16", not "{self.precision}"')
