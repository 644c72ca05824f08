"""Finds the tensor whose sigmoid is a model's value, so that the sigmoid can be taken in float32.

Near 1, float16 has steps of 1/2048. That would make scores of 4,500 and 4,900 equal, and 5,000 a
mate. The logit itself loses no more than two points of score there.
"""

from collections.abc import Mapping, Sequence

from kifumill_core.network.onnx.intake import OUTPUTS

_KEEP_THE_NUMBERS = frozenset(
    ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
)
"""What exporters put after the sigmoid. With one number a row, none changes their order."""


def value_logit(makers: Mapping[str, tuple[str, Sequence[str]]]) -> str | None:
    """The tensor's name, or None if the value is no sigmoid. It has one number a row, in any shape.

    `makers` gives the operator that makes each tensor of a checked model, and its inputs.
    """
    name = OUTPUTS[1]
    while name in makers:
        operator, inputs = makers[name]
        if operator == "Sigmoid":
            return inputs[0]
        if operator not in _KEEP_THE_NUMBERS:
            break
        name = inputs[0]
    return None
