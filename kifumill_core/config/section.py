"""The base of every config section."""

from typing import Any

import msgspec


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Values that contradict each other raise ValueError from `__post_init__`."""


def doc(description: str, *, before: Any = None, **limits: Any) -> msgspec.Meta:
    """A setting's one description, with its bounds (`ge`, `gt`, `le`, `lt`).

    A setting that is added to [search] or [selfplay] gives in `before` the value at which games
    are played as they were without it. See `growth.py`.
    """
    extra = None if before is None else {"before": before}
    return msgspec.Meta(description=description, extra=extra, **limits)
