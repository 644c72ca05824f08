"""What is wrong with the input: all of it is counted, and a bounded part is named."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from kifumill_core.system.text import printable

Kind = Literal["record", "ending", "minor"]
"""A bad record; what ends a file early, which a sample never misses; or a fault that costs only a
part of a record."""

_PLACES_NAMED = 5
_CAUSES_OF_A_FILE = 10
_CAUSES_IN_ALL = 100


class Damage(msgspec.Struct):
    """The faults of one file that have the same cause."""

    file: str
    cause: str
    kind: Kind
    count: int = 0
    places: list[str] = []
    """The first few, such as "record 3" or "line 12", counted from 1."""
    last_place: str = ""


class DamageLog:
    def __init__(self) -> None:
        self.counts: dict[Kind, int] = {"record": 0, "ending": 0, "minor": 0}
        self.unread_bytes = 0
        self.listed: list[Damage] = []
        self._file = ""
        self._by_cause: dict[str, Damage] = {}  # those of the present file

    def begin_file(self, label: str) -> None:
        self._file, self._by_cause = printable(label), {}

    def add(self, kind: Kind, cause: str, place: str) -> None:
        self._add(kind, cause, 1, [place], place)

    def add_records(self, kind: Kind, cause: str, numbers: Sequence[int]) -> None:
        """`numbers` rise, and may be none."""
        if numbers:
            places = [f"record {number}" for number in numbers[:_PLACES_NAMED]]
            self._add(kind, cause, len(numbers), places, f"record {numbers[-1]}")

    def _add(self, kind: Kind, cause: str, count: int, places: list[str], last: str) -> None:
        self.counts[kind] += count
        if cause not in self._by_cause:
            has_room = kind == "ending" or len(self._by_cause) < _CAUSES_OF_A_FILE
            if not has_room or len(self.listed) == _CAUSES_IN_ALL:
                return
            self._by_cause[cause] = Damage(self._file, printable(cause), kind)
            self.listed.append(self._by_cause[cause])
        entry = self._by_cause[cause]
        entry.count, entry.last_place = entry.count + count, last
        entry.places = [*entry.places, *places][:_PLACES_NAMED]
