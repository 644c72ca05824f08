"""Python arguments in the form that the command line gives them."""

import json
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from kifumill_core.system.errors import KifumillError, brief
from kifumill_core.system.text import expand_home

AnyPath = str | os.PathLike[str]


def whole_path(path: AnyPath) -> Path:
    """From the root, so that it still holds if the caller changes folder."""
    return expand_home(os.fspath(path), "path").absolute()


def overrides(settings: Mapping[str, Any] | None) -> list[str]:
    """{"search.simulations": 64} as the words that follow `--set`."""
    return [
        f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in (settings or {}).items()
    ]


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int. Raises KifumillError if it is none, or is out of range."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise KifumillError(
            f"{name} is {brief(repr(value))}: give a whole number from {least} to {most:,}"
        )
    return int(value)
