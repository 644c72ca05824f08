"""Finds what `network.module` names. Importing it runs the user's code."""

import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import nn

from kifumill_core.system.errors import KifumillError, is_out_of_memory
from kifumill_core.system.text import one_line

_FILE_MODULE = "kifumill_network_module"
"""What a file is imported as. Its own name could be that of a package, such as `trainer`."""


@contextmanager
def blamed_on(name: str, failure: str, fix: str) -> Iterator[None]:
    """Whatever the module's code raises within it becomes one line, but for want of memory."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a script may parse its arguments when imported
        if is_out_of_memory(error):
            raise
        kind = "" if isinstance(error, KifumillError) else f"{type(error).__name__}: "
        raise KifumillError(
            f"network.module {name} {failure} ({kind}{one_line(error)}): {fix}"
        ) from None


def import_factory(name: str) -> Callable[..., object]:
    """The class or function of `package.module:callable` or `file.py:callable`."""
    place, _, attribute = name.rpartition(":")
    if not place.endswith(".py"):
        with blamed_on(name, "cannot be imported", "install it, or put its folder on PYTHONPATH"):
            source = importlib.import_module(place)
    elif Path(place).is_file():
        with blamed_on(name, "cannot be imported", "correct the file, or install what it needs"):
            source = _import_file(Path(place))
    else:
        raise KifumillError(
            f"network.module names {place}, which is not there: put it back, "
            f"or give --set network.module=PATH:{attribute}"
        )
    with blamed_on(name, "is not found", "name a class or a function after the colon"):
        factory = operator.attrgetter(attribute)(source)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise KifumillError(
            f"network.module {name} is an instance of {type(factory).__name__}: "
            "name a module's class, or a function that makes one"
        )
    return factory


def _import_file(path: Path) -> ModuleType:
    """It can import the files beside it, though they never take the place of installed packages."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(_FILE_MODULE, path)
    assert spec and spec.loader
    sys.modules[_FILE_MODULE] = source = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    return source
