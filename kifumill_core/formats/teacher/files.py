"""The teacher files in a user's file, which may be plain, compressed or an archive."""

import io
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kifumill_core.formats.packing.archives import Member, members
from kifumill_core.formats.packing.folders import describe_kinds
from kifumill_core.formats.teacher.base import HEAD_BYTES, TeacherFormat
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import as_text

_BLOCK = 1 << 20

log = logging.getLogger(__name__)


class TeacherMember(NamedTuple):
    """A member that begins as its format does. It can be read once, until the next is asked for."""

    number: int
    """Its place among all the file's members, from 0."""
    member: Member
    format: TeacherFormat

    def blocks(self) -> Iterator[bytes]:
        """All its bytes."""
        return iter(partial(self.member.stream.read, _BLOCK), b"")

    def size(self) -> int:
        """In bytes, once unpacked."""
        stream = self.member.stream
        return stream.seek(0, os.SEEK_END) if stream.seekable() else sum(map(len, self.blocks()))


def checked(member: Member, known: TeacherFormat) -> Member:
    """The same member, still unread. Raises KifumillError unless it begins as its format does."""
    stream: io.BufferedReader = io.BufferedReader(member.stream, HEAD_BYTES)
    known.check_head(stream.peek(), member.label)
    return member._replace(stream=stream)


def teacher_members(path: Path, formats: Mapping[str, TeacherFormat]) -> Iterator[TeacherMember]:
    """The members that have one of these formats, by extension. The others are counted in the log.

    Raises KifumillError if there is none, or if one is not of the format that its name says.
    """
    found, others, label = False, Counter[str](), as_text(str(path))
    for number, member in enumerate(members(path)):
        if known := formats.get(member.extension):
            found = True
            yield TeacherMember(number, checked(member, known), known)
        else:
            others[member.extension] += 1
    if not found:
        raise KifumillError(
            f"{label} is not a {', '.join(formats)} file, or an archive of any: turn it into "
            "one with `kifumill convert`"
        )
    if others:
        log.warning("%s also holds files that are passed over: %s", label, describe_kinds(others))


class MemberFinder:
    """Opens members by their numbers. In rising order, that reads through an archive only once."""

    def __init__(self) -> None:
        self._members: Iterator[tuple[int, Member]] = iter(())
        self._path, self._last = Path(), 0

    def open(self, path: Path, number: int) -> Member:
        """The member's stream is valid until the next call, and while this finder is kept."""
        if path != self._path or number <= self._last:
            self._members = enumerate(members(path))
        self._path, self._last = path, number
        for place, member in self._members:
            if place == number:
                return member
        raise KifumillError(f"{path} changed while it was read: run the command again")
