"""Records that both mypy and Numba understand, each described once.

A Protocol class lists the fields. Kernels use it as an annotation, and `record_dtype` derives the
NumPy type of the arrays that hold it.
"""

from typing import Annotated, Any, Protocol, TypeVar, get_type_hints

import numpy as np

Record_co = TypeVar("Record_co", covariant=True)

Bool = Annotated[bool, np.bool_]
UInt8 = Annotated[int, np.uint8]
UInt16 = Annotated[int, np.uint16]
Int16 = Annotated[int, np.int16]
Int32 = Annotated[int, np.int32]
Int64 = Annotated[int, np.int64]
Float32 = Annotated[float, np.float32]
Float64 = Annotated[float, np.float64]


class Records(Protocol[Record_co]):
    """A one-dimensional array of records, as a kernel sees it."""

    def __getitem__(self, index: Any, /) -> Record_co: ...

    def __len__(self) -> int: ...


def record_dtype(fields: type) -> np.dtype[np.void]:
    """The aligned type of a class whose every field is `Annotated[Python type, NumPy type]`."""
    hints = get_type_hints(fields, include_extras=True)
    return np.dtype([(name, hint.__metadata__[0]) for name, hint in hints.items()], align=True)
