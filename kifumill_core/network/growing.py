"""A larger network that answers just as a smaller one does, so that it starts as strong."""

import re

import numpy as np

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.description import describe, settings_of
from kifumill_core.network.initial import random_weights
from kifumill_core.network.layers import Convolution
from kifumill_core.network.weights import Weights


def grown_weights(small: Weights, settings: NetworkSettings) -> Weights:
    """`settings` may ask for more blocks and more channels than `small` has, and nothing else.

    New channels get random inputs, so that they learn different things, but old channels ignore
    them at first. New blocks add zero to the trunk at first. They go before the old ones, because
    global pooling is counted from the last block.
    """
    large = random_weights(settings, settings.seed)
    new_blocks = settings.blocks - settings_of(small).blocks
    layers = describe(settings).layers
    adding = [layer for layer in layers if isinstance(layer, Convolution) and layer.skip]
    for layer in adding[: new_blocks * len(adding) // settings.blocks]:
        large[f"{layer.name}/gamma"][:] = 0
    for name, array in small.items():
        name = re.sub(r"(?<=^block)\d+", lambda number: str(int(number[0]) + new_blocks), name)
        old = tuple(slice(size) for size in array.shape)
        large[name][..., old[-1]] = 0
        large[name][old] = array
    return {name: np.ascontiguousarray(array) for name, array in large.items()}
