"""A network's arrays back to back in one buffer, so that one operation can update them all."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kifumill_core.network.weights import STATISTICS, VECTORS, Weights


def _group(name: str) -> int:
    return 2 if name.endswith(STATISTICS) else int(name.endswith(VECTORS))


class FlatLayout:
    """Matrices come first, then the learned vectors, then batch norm's statistics."""

    def __init__(self, weights: Weights) -> None:
        self._shapes = {name: weights[name].shape for name in sorted(sorted(weights), key=_group)}
        self.learned = [name for name in self._shapes if not name.endswith(STATISTICS)]
        """The names of the matrices and the vectors, in order."""
        matrices, vectors = (
            sum(array.size for name, array in weights.items() if _group(name) == group)
            for group in (0, 1)
        )
        self.matrices, self.vectors = slice(0, matrices), slice(matrices, matrices + vectors)

    def join(self, arrays: Mapping[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        """A flat copy of every array, or of the learned ones alone."""
        parts = [arrays[name].ravel() for name in self._shapes if name in arrays]
        return np.concatenate(parts, dtype=np.float32)

    def split(self, flat: Any) -> dict[str, Any]:
        """Views by name, of as many arrays as `flat` holds."""
        views, start = {}, 0
        for name, shape in self._shapes.items():
            if start < len(flat):
                views[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
        return views
