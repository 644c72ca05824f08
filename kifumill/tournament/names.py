"""Short names that tell the players apart."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from kifumill.arena.contest import LONGEST_NAME
from kifumill_core.system.text import printable

_LONGEST = LONGEST_NAME - len("#999")
_HEAD = 16


class Label(NamedTuple):
    """What a player's name is made from."""

    place: int
    """On the command line, from 1. It ends the name if nothing else tells two players apart."""
    source: str
    """Equal for players that no more of their paths would tell apart."""
    words: Sequence[str]
    """Any of them may be a path, of which the name keeps the end."""
    least_parts: int = 1

    def forms(self) -> list[str]:
        """From the shortest to the one with whole paths."""
        paths = [word.split("/") for word in self.words]
        return [
            _cut(printable(" ".join("/".join(path[-parts:]) for path in paths)))
            for parts in range(self.least_parts, max(self.least_parts, *map(len, paths)) + 1)
        ]


def choose_names(labels: Sequence[Label], earlier: Mapping[str, str]) -> list[str]:
    """A name for each. `earlier` has the source of each name that is in use, and stays so."""
    forms = [label.forms() for label in labels]
    sources = {name: {source} for name, source in earlier.items()}
    for label, own in zip(labels, forms, strict=True):
        for form in own:
            sources.setdefault(form, set()).add(label.source)
    names: list[str] = []
    for label, own in zip(labels, forms, strict=True):
        name = next((form for form in own if len(sources[form]) == 1), own[0])
        names.append(_numbered(name, label.place, {*earlier, *names}))
    return names


def _numbered(name: str, place: int, taken: Collection[str]) -> str:
    if name not in taken:
        return name
    return next(each for number in count(place) if (each := f"{name}#{number}") not in taken)


def _cut(name: str) -> str:
    if len(name) <= _LONGEST:
        return name
    return f"{name[:_HEAD]}...{name[_HEAD + 3 - _LONGEST :]}"
