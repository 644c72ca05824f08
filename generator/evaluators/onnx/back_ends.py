"""The back ends `onnxruntime` and `tensorrt`.

On a GPU the model is wrapped, so that it unpacks its own inputs. On the CPU a kernel does that
faster.
"""

import logging
import os
from pathlib import Path

import msgspec
import onnx
import onnxruntime
from onnx import helper

from generator.evaluators.back_end import BackEnd, Mode, Order
from generator.evaluators.host import HostEvaluator, move_capacity
from generator.evaluators.interface import Evaluator
from generator.evaluators.onnx.bound import BoundEvaluator
from generator.evaluators.onnx.int8 import quantise
from generator.evaluators.onnx.providers import (
    CUDA,
    TENSORRT,
    Providers,
    cuda_providers,
    device_session,
    require_libraries,
    tensorrt_providers,
)
from generator.evaluators.onnx.stem import Stem, split_stem
from generator.evaluators.onnx.tensorrt_builder import build_in_child
from generator.evaluators.onnx.tensorrt_cache import EngineCache
from generator.evaluators.wrapper import wrap
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.jit.cache import cache_root
from kifumill_core.network.onnx.feeding import input_batches, plane_feeder
from kifumill_core.network.onnx.intake import CheckedModel, ModelSpec, new_session
from kifumill_core.network.onnx.model_file import WeightFiles
from kifumill_core.network.onnx.side_files import is_external
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.cuda import prepare_gpu, tensorrt_version
from kifumill_core.system.errors import KifumillError

log = logging.getLogger(__name__)


class Graph(msgspec.Struct, frozen=True):
    """A model as ONNX Runtime will load it."""

    model: bytes
    spec: ModelSpec
    stem: Stem | None = None
    """The first layer, if it was cut off the model for our own kernel to compute."""
    files: WeightFiles | None = None


class _FromFiles(HostEvaluator):
    """A large model on the CPU, which reads its weights from their files at every batch."""

    def __init__(
        self, session: onnxruntime.InferenceSession, spec: ModelSpec, rows: int, files: WeightFiles
    ) -> None:
        super().__init__(session, spec, rows)
        self._files = files

    def evaluate(self, leaves: Leaves, rows: int) -> None:
        self._files.check_unchanged()  # to read past the end of a shortened file is a crash
        super().evaluate(leaves, rows)
        self._files.check_unchanged()


class OnnxRuntime(BackEnd[Graph]):
    form = Graph
    cpu_precisions, is_optional = ("int8", "fp32"), False
    takes_large_models = True
    gpu_modes = Mode(0, "fp16"), Mode(2, "tf32"), Mode(3, "fp32")

    def is_installed(self, gpu: int) -> bool:
        return gpu < 0 or CUDA in onnxruntime.get_available_providers()

    def check(self, settings: EvaluatorSettings, gpu: int) -> None:
        if gpu >= 0:
            require_libraries(tensorrt=False)

    def prepare(self, order: Order, checked: CheckedModel) -> Graph:
        graph, spec, stem = checked.proto, checked.spec, None
        if order.gpu >= 0:
            halves = order.settings.precision == "fp16"
            graph = _wrapped(_to_fp16(graph) if halves else graph, spec, order)
        elif order.settings.precision == "int8":
            if checked.files:
                raise KifumillError("it is too large to quantise")
            stem, graph = split_stem(graph, spec) or (None, graph)
            new_feeder = stem.feeder if stem else plane_feeder
            graph = quantise(graph, input_batches(spec, order.calibration, new_feeder))
        return Graph(graph.SerializeToString(), spec, stem, checked.files)

    def open(self, order: Order, form: Graph) -> Evaluator:
        precision = order.settings.precision
        if order.gpu >= 0:
            return _bound(
                order, form.model, "CUDA", cuda_providers(order.gpu, precision), form.files
            )
        session = new_session(form.model, threads=order.settings.cpu_threads, files=form.files)
        if form.files:
            return _FromFiles(session, form.spec, order.batch_size, form.files)
        new_feeder = form.stem.feeder if form.stem else plane_feeder
        return HostEvaluator(session, form.spec, order.batch_size, precision, new_feeder)


class TensorRt(BackEnd[bytes]):
    """ONNX Runtime with TensorRT as its provider, which builds an engine for each model."""

    form = bytes
    gpu_modes = Mode(0, "fp16"), Mode(4, "tf32"), Mode(4, "fp32")
    build_seconds = 1800.0

    def is_installed(self, gpu: int) -> bool:
        return TENSORRT in onnxruntime.get_available_providers() and bool(tensorrt_version())

    def check(self, settings: EvaluatorSettings, gpu: int) -> None:
        require_libraries(tensorrt=True)

    def prepare(self, order: Order, checked: CheckedModel) -> bytes:
        """The weights stay in float32, since TensorRT chooses each layer's type itself."""
        return _wrapped(checked.proto, checked.spec, order).SerializeToString()

    def open(self, order: Order, form: bytes) -> Evaluator:
        """The engine is built once, and every lane's session loads it from the cache."""
        gpu, precision = order.gpu, order.settings.precision
        versions = tensorrt_version(), onnxruntime.__version__
        toolchain = prepare_gpu(gpu), *versions, precision, os.environ.get("NVIDIA_TF32_OVERRIDE")
        limit = order.settings.engine_cache_mb << 20

        def build(folder: Path) -> None:
            log.info("building a TensorRT engine: the first of its shape can take minutes")
            build_in_child(form, tensorrt_providers(gpu, precision, folder))

        cache = EngineCache(cache_root() / "tensorrt", limit, repr(toolchain))
        with cache.engine(form, build) as folder:
            return _bound(order, form, "TensorRT", tensorrt_providers(gpu, precision, folder))


def _wrapped(model: onnx.ModelProto, spec: ModelSpec, order: Order) -> onnx.ModelProto:
    rows = spec.fixed_batch or order.batch_size
    return wrap(model, spec, rows, move_capacity(rows))


def _to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that computes in half precision, with inputs and outputs still in float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16  # it extends sys.path

    if not (linked := [each for each in model.graph.initializer if is_external(each)]):
        return convert_float_to_float16(model, keep_io_types=True)
    # The converter cannot read linked weights. As inputs they get a Cast, done at loading.
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    del bare.graph.initializer[:]
    bare.graph.initializer.extend(each for each in model.graph.initializer if not is_external(each))
    for each in linked:
        bare.graph.input.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    halved = convert_float_to_float16(bare, keep_io_types=True)
    del halved.graph.input[len(model.graph.input) :]
    halved.graph.initializer.extend(linked)
    return halved


def _bound(
    order: Order,
    wrapped: bytes,
    library: str,
    providers: Providers,
    files: WeightFiles | None = None,
) -> Evaluator:
    description = f"ONNX Runtime, {library} on GPU {order.gpu}, {order.settings.precision}"
    return BoundEvaluator(lambda: device_session(wrapped, providers, files), order.gpu, description)
