"""The network, described once: a trunk of blocks, and named heads with their losses.

The first weights, the ONNX graph, the learner's loss, and the passes of Chainer, PyTorch and our
own kernels all follow from this file. A new head is one more entry in `HEADS`.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.layers import (
    BOARD,
    HEAD_CHANNELS,
    HEAD_PARTS,
    SQUARES,
    Attention,
    Convolution,
    Dense,
    Head,
    Layer,
    Means,
    Planes,
    Side,
    SigmoidLoss,
    SoftmaxLoss,
    SquareBias,
    Trunk,
)
from kifumill_core.shogi.leaves import (
    BOARD_PLANES,
    ENTERING_KING_HAND_PLANES,
    HAND_PLANES,
    POLICY_LABELS,
)

_HEAD_GAIN = 0.1
"""Small heads start the policy near uniform and the value near one half."""
_POLICY_PLANES = POLICY_LABELS // SQUARES
_SOFT_TEMPERATURE = 4.0
_QUERY_GAMMA = HEAD_CHANNELS**-0.25
"""Queries and keys of this size give logits with a variance of 1, so attention needs no scale."""


def _policy_layers(trunk: Trunk) -> list[Layer]:
    side = trunk.history("history/policy", _HEAD_GAIN)
    return [Planes("policy", trunk.name, trunk.channels, _POLICY_PLANES, _HEAD_GAIN, side)]


def _hidden_units(trunk: Trunk) -> int:
    return max(32, trunk.channels)


def _value_layers(trunk: Trunk) -> list[Layer]:
    """A pooled head has no weights for single squares, so it needs fewer games than a flat one."""
    units, side = _hidden_units(trunk), trunk.history("history/value", 0.5)
    if trunk.value_head == "pooled":
        inputs = max(16, trunk.channels // 4)
        reading: list[Layer] = [
            Convolution("pooled", trunk.name, trunk.channels, inputs, size=1),
            Means("means", "pooled", inputs),
        ]
    else:
        planes = max(2, trunk.channels // 8)
        inputs = planes * SQUARES
        reading = [Convolution("value", trunk.name, trunk.channels, planes, size=1)]
    return [
        *reading,
        Dense("hidden", reading[-1].name, inputs, units, side=side, relu=True),
        Dense("outcome", "hidden", units, 1, _HEAD_GAIN),
    ]


HEADS = [
    Head("policy", _policy_layers, SoftmaxLoss(lambda minibatch, _: minibatch.moves)),
    Head(
        "value",
        _value_layers,
        SigmoidLoss(lambda minibatch, learner: minibatch.value_targets(learner.search_value_share)),
        weight=lambda learner: learner.value_weight,
    ),
    # The search's target is nearly one move. This one also teaches how the others rank.
    Head(
        "soft_policy",
        lambda trunk: [Planes("soft", trunk.name, trunk.channels, _POLICY_PLANES, _HEAD_GAIN)],
        SoftmaxLoss(lambda minibatch, _: minibatch.moves.softened(_SOFT_TEMPERATURE)),
        weight=lambda _: 2.0,
        exported=False,
    ),
    # A game has one result but many exchanges, so this gives the value's layers more to learn from.
    Head(
        "material",
        lambda trunk: [Dense("material", "hidden", _hidden_units(trunk), 4, _HEAD_GAIN)],
        SigmoidLoss(lambda minibatch, _: minibatch.material_targets()),
        weight=lambda learner: learner.value_weight,
        exported=False,
    ),
]


class Network(NamedTuple):
    """One network's layers, at their sizes."""

    layers: list[Layer]
    """In running order."""
    outputs: list[tuple[Head, str]]
    """Each head, and the layer that gives its logits."""
    hand_planes: int
    """Of `input2`."""
    history_units: int
    """The size of the LSTM, whose weights are named `history/part`. 0 if there is none."""

    def is_board(self, source: str) -> bool:
        """Whether the layer of this name gives a board, and not rows."""
        rows = [each.name for each in self.layers if isinstance(each, Means | Planes | Dense)]
        return source not in rows

    def layers_of(self, heads: Collection[str]) -> list[Layer]:
        """The layers that the heads of these names need, in running order."""
        needed = {last for head, last in self.outputs if head.name in heads}
        for layer in reversed(self.layers):
            if layer.name in needed:
                needed.update(_sources(layer))
        return [layer for layer in self.layers if layer.name in needed]

    def training_layers(self) -> list[Layer]:
        """The layers that no exported head needs."""
        exported = self.layers_of([head.name for head, _ in self.outputs if head.exported])
        return [layer for layer in self.layers if layer not in exported]

    def spent_layers(self) -> list[list[str]]:
        """For each layer, those that it is the last to read, whose memory can then be freed."""
        last_reader = {name: layer.name for layer in self.layers for name in _sources(layer)}
        kept = {last for _, last in self.outputs}
        spent: dict[str, list[str]] = {layer.name: [] for layer in self.layers}
        for name in last_reader.keys() - kept:
            spent[last_reader[name]].append(name)
        return list(spent.values())


def _sources(layer: Layer) -> list[str]:
    skip = layer.skip if isinstance(layer, Convolution) else ""
    return [layer.source, skip] if skip else [layer.source]


def describe(settings: NetworkSettings, heads: list[Head] = HEADS) -> Network:
    """The network that these settings ask for."""
    hand_planes = ENTERING_KING_HAND_PLANES if settings.entering_king else HAND_PLANES
    layers: list[Layer] = list(_trunk_layers(settings, hand_planes))
    trunk, outputs = _trunk(settings), []
    for head in heads:
        layers += head.layers(trunk)
        outputs.append((head, layers[-1].name))
    return Network(layers, outputs, hand_planes, settings.history_units)


def network_of(weights: Mapping[str, np.ndarray]) -> Network:
    """The network that has these weights. It lacks any head that was added since they were made."""
    settings = settings_of(weights)
    trunk = _trunk(settings)
    return describe(settings, [h for h in HEADS if f"{h.layers(trunk)[-1].name}/W" in weights])


def has_attention(weights: Mapping[str, np.ndarray]) -> bool:
    """Whether these weights, which may be any network's, are those of our attention network."""
    return "block0attention/b" in weights


def settings_of(weights: Mapping[str, np.ndarray]) -> NetworkSettings:
    """The sizes of a network, from its weights: folded or not, in our order of axes or ONNX's."""
    channels = weights["stem/W"].size // (9 * BOARD_PLANES)
    return NetworkSettings(
        block="attention" if has_attention(weights) else "residual",
        blocks=next(block for block in count() if f"block{block}a/W" not in weights),
        channels=channels,
        entering_king=weights["hand/W"].size == ENTERING_KING_HAND_PLANES * channels,
        global_pooling=any(name.endswith("/pool") for name in weights),
        value_head="pooled" if "pooled/W" in weights else "flat",
        history_units=weights["history/moves"].shape[-1] if "history/moves" in weights else 0,
    )


def _trunk(settings: NetworkSettings) -> Trunk:
    last = f"block{settings.blocks - 1}b"
    return Trunk(last, settings.channels, settings.history_units, settings.value_head)


def _trunk_layers(settings: NetworkSettings, hand_planes: int) -> Iterator[Layer]:
    width, source = settings.channels, "stem"
    hands = Side("hands", "hand/W", hand_planes, gain=0.5)
    yield Convolution("stem", BOARD, BOARD_PLANES, width, side=hands)
    if settings.block == "attention":
        yield SquareBias("squares", source, width)
        source = "squares"
    block_layers = _attention_block if settings.block == "attention" else _residual_block
    for block in range(settings.blocks):
        layers = block_layers(settings, block, source)
        yield from layers
        source = layers[-1].name


def _branch_gamma(settings: NetworkSettings) -> float:
    """What a block adds to the trunk starts small, so that depth does not inflate the trunk."""
    return 0.5 / settings.blocks**0.5


def _residual_block(settings: NetworkSettings, block: int, source: str) -> list[Convolution]:
    width, first, second = settings.channels, f"block{block}a", f"block{block}b"
    pooled = settings.global_pooling and (settings.blocks - block) % 2 == 1
    mean = Side("mean", f"{first}/pool", width, gain=0.5) if pooled else None
    return [
        Convolution(first, source, width, width, side=mean),
        Convolution(second, first, width, width, gamma=_branch_gamma(settings), skip=source),
    ]


def _attention_block(settings: NetworkSettings, block: int, source: str) -> list[Layer]:
    """Attention, then a feed-forward part that is 3x3 and 1x1. Each is added to the trunk as it is.

    All the norms are batch norms: they fold away for play, and they do not mix channels, so the
    network can grow wider with the same answers.
    """
    width, name, gamma = settings.channels, f"block{block}", _branch_gamma(settings)
    attention = Attention(f"{name}attention", f"{name}parts", heads=-(-width // HEAD_CHANNELS))
    inner, mix = attention.outputs, f"{name}mix"
    parts = HEAD_PARTS * inner
    first, second = _residual_block(settings, block, mix)
    return [
        Convolution(attention.source, source, width, parts, 1, _QUERY_GAMMA, relu=False),
        attention,
        Convolution(mix, attention.name, inner, width, 1, gamma, skip=source, relu=False),
        first,
        second._replace(size=1, relu=False),
    ]
