"""Importing Chainer 7.8, which predates NumPy 2 and the removal of `pkg_resources`."""

import functools
import importlib
import importlib.util
import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from kifumill_core.system.errors import KifumillError


def chainer_installed() -> bool:
    """Whether Chainer can be found, without importing it."""
    return importlib.util.find_spec("chainer") is not None


@functools.cache
def import_chainer() -> Any:
    """The `chainer` module. Nothing else may import it first."""
    if not chainer_installed():
        raise KifumillError("Chainer is not installed: run `kifumill setup`")
    # Its check needs pkg_resources, and warns about every CuPy since version 8.
    environment_check = ModuleType("chainer._environment_check")
    vars(environment_check)["check"] = lambda: None
    sys.modules.setdefault(environment_check.__name__, environment_check)
    vars(np).setdefault(
        "sctypes",
        {
            "int": [np.int8, np.int16, np.int32, np.int64],
            "float": [np.float16, np.float32, np.float64],
        },
    )
    with warnings.catch_warnings(action="ignore"):  # of no cuDNN 8 and no NCCL: we do without both
        return importlib.import_module("chainer")
