"""What every page shares: its templates and style, and how it is written."""

from importlib.resources import files
from pathlib import Path

import jinja2

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from kifumill_core.system.text import printable


def asset(name: str) -> str:
    """The text of a file in this folder."""
    return files("kifumill.report").joinpath(name).read_text(encoding="utf-8")


def templates() -> jinja2.Environment:
    """Those in this folder. Whatever they are given is escaped, unless it is `Markup`."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,.0f}".format, percent="{:.1%}".format)
    environment.filters.update(printable=printable)
    return environment


def check_page_name(path: Path, option: str) -> None:
    """So that no slip makes a page of a user's data. `option` is the one that gave the name."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise KifumillError(f"{option} {path}: give the name of a file that ends in .html")


def write_page(path: Path, page: str, option: str) -> None:
    """Whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, page.encode())
    except OSError as error:
        raise KifumillError(
            f"cannot write {path} ({error.strerror}): name another place with {option}"
        ) from None
