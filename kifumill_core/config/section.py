"""The base of every config section."""

from typing import Any

import msgspec


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Values that contradict each other raise ValueError from `__post_init__`."""


def doc(description: str, **limits: Any) -> msgspec.Meta:
    """A setting's one description, with its bounds (`ge`, `gt`, `le`, `lt`)."""
    return msgspec.Meta(description=description, **limits)
