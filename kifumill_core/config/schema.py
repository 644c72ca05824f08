"""Every setting's name, default, range and description, read from the structs.

Error messages and the reference in docs/config.md are both made from this.
"""

from dataclasses import dataclass
from typing import Any, get_args

import msgspec
from msgspec import inspect

from kifumill_core.config import Config

_LIMIT_WORDS = {"ge": "no less than", "gt": "above", "le": "up to", "lt": "below"}
_KIND_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Setting:
    """One key of the config."""

    annotation: Any
    default: Any
    description: str
    choices: tuple[Any, ...]
    limits: dict[str, float]
    """By msgspec's names: ge, gt, le, lt."""

    @property
    def allowed(self) -> str:
        """The valid values, in words."""
        if self.choices:
            return "one of " + ", ".join(map(as_toml, self.choices))
        kind = _KIND_WORDS.get(get_args(self.annotation)[0], "a list")
        if self.limits.keys() == {"ge", "le"}:
            return f"{kind} from {self.limits['ge']} to {self.limits['le']}"
        bounds = " and ".join(f"{_LIMIT_WORDS[name]} {at}" for name, at in self.limits.items())
        return f"{kind} {bounds}".strip()


def as_toml(value: Any) -> str:
    """A number, text or list as a config would spell it, on one line."""
    if isinstance(value, list | tuple):  # the library gives each element a line
        return f"[{', '.join(map(as_toml, value))}]"
    return msgspec.toml.encode({"value": value}).decode().removeprefix("value = ").rstrip("\n")


def _describe(field: msgspec.structs.FieldInfo, default: Any) -> Setting:
    bare, meta = get_args(field.type)
    kind = inspect.type_info(bare)
    return Setting(
        annotation=field.type,
        default=default,
        description=meta.description,
        choices=kind.values if isinstance(kind, inspect.LiteralType) else (),
        limits={name: at for name in _LIMIT_WORDS if (at := getattr(meta, name)) is not None},
    )


SECTIONS = {field.name: field.type() for field in msgspec.structs.fields(Config)}
"""Each section, with its defaults."""

SETTINGS = {
    f"{name}.{field.name}": _describe(field, getattr(section, field.name))
    for name, section in SECTIONS.items()
    for field in msgspec.structs.fields(section)
}
