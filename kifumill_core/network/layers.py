"""The words in which `description.py` describes the network: six kinds of layer, and two losses.

A layer reads a board of (batch, channels, 9, 9) or rows of (batch, n). Its weights are named
`LAYER/part`. Kernels are (rows, columns, in, out), and matrices are (in, out).
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.network.encoded import Choices, Encoded

SQUARES = 81
BOARD = "input1"
"""The name by which a layer reads the position's planes."""
HEAD_CHANNELS = 16
"""The size of each part of an attention head. A wider network has more heads."""
HEAD_PARTS = 4
"""What a head reads of each square, in this order: a query, a key, a value and a gate."""
MEAN_CENTRE, MEAN_SCALE = 0.4, 5.0
"""After a batch norm and a ReLU, a channel's mean stays near 0.4. The next layer learns from how it
varies, so that is brought to the size of other layers' inputs."""
OFFSETS = 17 * 17
"""The ways from one square to another: -8 to 8 files, by -8 to 8 ranks."""
_PLACES = np.add.outer(17 * np.arange(9), np.arange(9)).ravel()
OFFSET_BETWEEN = _PLACES - _PLACES[:, None] + OFFSETS // 2
"""(81, 81): which offset leads from the row's square to the column's."""


class Side(NamedTuple):
    """A second, small input of a layer: rows that a matrix maps to a bias for each sample."""

    rows: Literal["hands", "mean", "history"]
    """The constant planes of `input2`, the mean of the layer's input over the board, or the state
    of the LSTM that has read the latest moves. The first two are for a `Convolution`, and the last
    is for the other layers."""
    matrix: str
    inputs: int
    gain: float
    """Of its first weights, beside He's scale."""


class Convolution(NamedTuple):
    """A board to a board: batch norm(W * source + side) + skip, and usually ReLU."""

    name: str
    source: str
    inputs: int
    outputs: int
    size: Literal[1, 3] = 3
    gamma: float = 1.0
    """The batch norm's first scale."""
    side: Side | None = None
    skip: str = ""
    """The layer whose board is added, if any."""
    relu: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, 3, self.inputs, self.outputs) if self.size == 3 else (self.inputs, self.outputs)


class SquareBias(NamedTuple):
    """A board to a board: source + W, which has a row for each square and so tells them apart."""

    name: str
    source: str
    outputs: int
    side: None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return SQUARES, self.outputs


class Attention(NamedTuple):
    """A board to a board: for each head, sigmoid(gates) softmax(queries keys^T + bias) values.

    The softmax is over the squares, and each square's gates scale what it has gathered. The
    source's channels are (heads, `HEAD_PARTS`, `HEAD_CHANNELS`). The only weights are `b`, of
    (`OFFSETS`, heads): the bias, by the offset from query to key.
    """

    name: str
    source: str
    heads: int
    side: None = None

    @property
    def outputs(self) -> int:
        return self.heads * HEAD_CHANNELS


class Means(NamedTuple):
    """A board to rows: `MEAN_SCALE` (each channel's mean - `MEAN_CENTRE`). It has no weights.

    Only `Dense` layers read it. Folding moves the two constants into them, and leaves the mean.
    """

    name: str
    source: str
    outputs: int
    side: None = None


class Planes(NamedTuple):
    """A board to rows: a 1x1 convolution, laid out plane by plane, with a bias for each output."""

    name: str
    source: str
    inputs: int
    planes: int
    gain: float = 1.0
    side: Side | None = None

    @property
    def outputs(self) -> int:
        return self.planes * SQUARES

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs, self.planes


class Dense(NamedTuple):
    """Rows, or a board laid out plane by plane, to rows: source W + b + side, and maybe ReLU."""

    name: str
    source: str
    inputs: int
    outputs: int
    gain: float = 1.0
    side: Side | None = None
    relu: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs, self.outputs


Layer = Convolution | SquareBias | Attention | Means | Planes | Dense


class Trunk(NamedTuple):
    """What a head may build on."""

    name: str
    """The last layer of the last block."""
    channels: int
    history_units: int
    value_head: Literal["pooled", "flat"]

    def history(self, matrix: str, gain: float) -> Side | None:
        """The LSTM's state as a side input, if the network has an LSTM."""
        return Side("history", matrix, self.history_units, gain) if self.history_units else None


class SoftmaxLoss(NamedTuple):
    """Cross-entropy over the outputs that are allowed. A model gives the head's logits."""

    target: Callable[[Encoded, LearnerSettings], Choices]


class SigmoidLoss(NamedTuple):
    """Cross-entropy of each output by itself. A model gives the head's chances, from 0 to 1."""

    target: Callable[[Encoded, LearnerSettings], NDArray[np.float32]]
    """Chances of (batch,) or (batch, outputs), and NaN where there is nothing to learn."""


class Head(NamedTuple):
    """One thing that the network predicts."""

    name: str
    layers: Callable[[Trunk], list[Layer]]
    """In running order. The last gives the logits, as rows."""
    loss: SoftmaxLoss | SigmoidLoss
    weight: Callable[[LearnerSettings], float] = lambda _: 1.0
    """Of its loss, in the sum that training lowers."""
    exported: bool = True
    """Whether a model gives it, as the output `output_NAME`. If not, only checkpoints hold it."""
