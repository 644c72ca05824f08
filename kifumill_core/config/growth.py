"""Settings between releases: what a trainer tells its workers, and what a game records.

A setting that was added later is left out for as long as it has its `before` value. An older worker
then never meets it, and a seed gives the same record as it did without the setting.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, get_args

import msgspec

from kifumill_core.config.section import Section

SomeSection = TypeVar("SomeSection", bound=Section)


def stated_settings(section: Section) -> dict[str, Any]:
    """The section's values by name, without those that are still at their `before` value."""
    implied = implied_settings(type(section))
    values = msgspec.to_builtins(section).items()
    return {name: value for name, value in values if (name, value) not in implied.items()}


def without_new_defaults(section: SomeSection) -> SomeSection:
    """The section with each added setting at its `before` value, unless it was set otherwise."""
    defaults = type(section)()
    implied = implied_settings(type(section)).items()
    unset = {
        name: old for name, old in implied if getattr(section, name) == getattr(defaults, name)
    }
    return msgspec.structs.replace(section, **unset)


@cache
def implied_settings(kind: type[Section]) -> Mapping[str, Any]:
    """What it means that a setting is not stated: its `before` value, if it has one."""
    extras = ((each.name, get_args(each.type)[1].extra) for each in msgspec.structs.fields(kind))
    return {name: extra["before"] for name, extra in extras if extra}


def adopt_settings(
    kind: type[SomeSection], stated: Mapping[str, Any]
) -> tuple[SomeSection, list[str]]:
    """The section that another release has stated, and the names that this one had to ignore.

    A name is ignored if it is unknown, or if its value is not one that this release allows.
    """
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    usable = {name: value for name, value in stated.items() if _fits(value, types.get(name))}
    section = msgspec.convert({**implied_settings(kind), **usable}, kind)
    return section, [name for name in stated if name not in usable]


def _fits(value: Any, annotation: Any) -> bool:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        return False
    return annotation is not None
