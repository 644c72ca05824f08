"""A network's arrays back to back in one buffer, so that one operation can update them all."""

import itertools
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
        sizes = [math.prod(shape) for shape in self._shapes.values()]
        stretches = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self._places = dict(zip(self._shapes, itertools.starmap(slice, stretches), strict=True))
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
        held = (name for name, place in self._places.items() if place.start < len(flat))
        return {name: self.view(flat, name) for name in held}

    def view(self, flat: Any, name: str) -> Any:
        """One array of `flat`, in its own shape."""
        return flat[self._places[name]].reshape(self._shapes[name])
