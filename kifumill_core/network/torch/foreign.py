"""The forward pass of another program's network, from packed features, with gradients."""

from collections.abc import Mapping

import onnx
import torch
from torch import Tensor

from kifumill_core.network.onnx.foreign import foreign_program
from kifumill_core.network.onnx.intake import HISTORY
from kifumill_core.network.onnx.program import host_tensors
from kifumill_core.network.torch.graph import TorchGraph
from kifumill_core.network.torch.planes import unpack_inputs
from kifumill_core.network.weights import Weights


class ForeignPass:
    """Called as `run_network` is, but for the network. `weights` only tell it their names."""

    def __init__(self, graph: bytes, weights: Weights, device: torch.device) -> None:
        ports = {each.name: each for each in onnx.load_model_from_string(graph).graph.input}
        self._hand_planes = ports["input2"].type.tensor_type.shape.dim[1].dim_value
        self._graphs = {}
        for training in (False, True):
            program = foreign_program(graph, weights, training)
            on_host = host_tensors(program)
            constants = {
                name: torch.tensor(array, device="cpu" if name in on_host else device)
                for name, array in program.constants.items()
            }
            self._graphs[training] = TorchGraph(program.steps, constants)

    def __call__(
        self, weights: Mapping[str, Tensor], features: Tensor, training: bool
    ) -> dict[str, Tensor]:
        board, hands, history = unpack_inputs(features, self._hand_planes)
        planes = hands.float()[:, None, None].expand(-1, 9, 9, -1).contiguous().permute(0, 3, 1, 2)
        inputs = {"input1": board.float(), "input2": planes, HISTORY: history}
        for name, tensor in weights.items():
            inputs[name] = tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor
        policy, value = self._graphs[training](inputs)
        return {"policy": policy, "value": value}
