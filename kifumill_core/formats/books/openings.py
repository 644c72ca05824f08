"""Where games start: a file, an archive or a folder of any number of positions.

Large binary files are read where they lie, and all else through an index. Opening a book
therefore costs the same whatever its size, once it has been indexed.
"""

import hashlib
import logging
import os
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from kifumill_core.config.play import LONGEST_GAME, SelfPlaySettings
from kifumill_core.formats.books import indexing
from kifumill_core.formats.books.in_place import is_read_in_place, open_in_place
from kifumill_core.formats.books.index_cache import indexed
from kifumill_core.formats.books.likely_lines import LikelyLines
from kifumill_core.formats.books.roots import BadRootError, RootFile, play_line
from kifumill_core.formats.packing.archives import content_extension, is_hidden
from kifumill_core.formats.packing.folders import describe_kinds
from kifumill_core.records.game import Opening
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError

MATCH_SAMPLE = 10_000
"""How many openings are taken from a large book, for games whose number is not yet known."""
_SPOT_CHECKS = 16
_MOST_REDRAWS = 10_000
_MOST_OPEN_FILES = 64

log = logging.getLogger(__name__)


class _Section(NamedTuple):
    roots: RootFile
    numbers: Sequence[int]
    """Of the roots that count: all, but for those that are known to be bad or finished."""
    digest: str
    longest: int | None
    """None unless every root has been checked."""


class OpeningBook:
    """The start positions at `path`, numbered from 0 in their order. For one thread at a time.

    A root needs fewer than `max_plies` moves. Bad entries are left out, and logged. Raises
    KifumillError if half of the entries are bad, or if a file is not what its name says.
    """

    def __init__(self, path: str | os.PathLike[str], max_plies: int | None = None) -> None:
        self.path = Path(path)
        self._lines: LikelyLines | None = None
        self._passed_over, self._finished = Counter[str](), 0
        self._bad, self._first_faults = 0, list[str]()
        self._sections = list(self._open_sections())
        self._firsts = list(accumulate((len(each.numbers) for each in self._sections), initial=0))
        self.id = hashlib.sha256(
            " ".join(each.digest for each in self._sections).encode()
        ).hexdigest()[:16]
        """The same for the same positions, wherever their file lies."""
        self.skipped = Counter[str]()
        """The roots that `get` could not give, by reason."""
        self._report_faults()
        self._report_opening()
        for section in self._sections:
            if section.longest is None:
                _spot_check(section.roots)
        self.set_limit(max_plies)

    def __len__(self) -> int:
        return self._firsts[-1]

    def set_limit(self, max_plies: int | None) -> None:
        """Change `max_plies`. Raises KifumillError if a root is known to reach it."""
        self._max_plies = max_plies
        if max_plies is not None:
            require_room(max(each.longest or 0 for each in self._sections), max_plies)

    def set_order(self, order: str) -> None:
        """Take `selfplay.opening_order`. With "likely", `draw` follows the moves of a .db book."""
        self._lines = (self._lines or LikelyLines(self.path)) if order == "likely" else None

    def get(self, number: int) -> Opening | None:
        """A root, checked by the rules. None, with a count in `skipped`, if it cannot be played."""
        index = bisect_right(self._firsts, number) - 1
        section = self._sections[index]
        try:
            position = section.roots.position(section.numbers[number - self._firsts[index]])
        except BadRootError as error:
            return self._skip("bad", str(error))
        root = f"{self.path}, start position {number + 1:,}"
        if position.outcome():
            return self._skip("already over", f"{root}: the game is already over")
        if self._max_plies is not None and len(position.move_codes) >= self._max_plies:
            return self._skip("too long", f"{root}: its moves reach selfplay.max_plies")
        return _opening(position)

    def draw(self, chance: float) -> Opening:
        """The root at `chance`, from 0 up to 1. If that cannot be played, it seeds another try."""
        if self._lines:
            return self._lines.draw(chance, self._max_plies or LONGEST_GAME)
        for _ in range(_MOST_REDRAWS):
            if opening := self.get(int(chance * len(self))):
                return opening
            chance = random.Random(chance).random()
        raise KifumillError(
            f"hardly any start position in {self.path} can be played ({self._reasons()}): "
            "give another file"
        )

    def log_skipped(self) -> None:
        """Sum up what has been skipped, if anything has."""
        if self.skipped:
            log.warning("%s: skipped start positions: %s", self.path, self._reasons())

    def _reasons(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())

    def _skip(self, reason: str, message: str) -> Opening | None:
        self.skipped[reason] += 1
        if (count := self.skipped[reason]) <= indexing.NAMED_FAULTS:
            more = ". More of this kind are only counted" if count == indexing.NAMED_FAULTS else ""
            log.warning("skipped %s%s", message, more)
        return None

    def _open_sections(self) -> Iterator[_Section]:
        files = self._files_of_folder() if self.path.is_dir() else [self.path]
        for in_place, group in groupby(files, is_read_in_place):
            if in_place:
                for file in group:
                    roots, digest = open_in_place(file, len(files) <= _MOST_OPEN_FILES)
                    yield _Section(roots, range(len(roots)), digest, None)
                continue
            roots, index = indexed(list(group))
            self._passed_over.update(index.passed_over)
            self._bad += index.fault_count
            self._first_faults += index.first_faults
            if index.finished is None:
                yield _Section(roots, range(len(roots)), index.digest, None)
                continue
            self._finished += len(index.finished)
            numbers = sorted(set(range(len(roots))).difference(index.finished, index.bad))
            yield _Section(roots, numbers, index.digest, index.longest)

    def _files_of_folder(self) -> list[Path]:
        files = []
        for path in sorted(self.path.rglob("*")):
            if path.is_dir() or is_hidden(path.relative_to(self.path).as_posix()):
                continue
            extension = content_extension(path)
            if extension is None or indexing.holds_roots(path.name, extension):
                files.append(path)
            else:
                self._passed_over[extension] += 1
        return files

    def _report_faults(self) -> None:
        if not self._bad:
            return
        total = self._bad + self._finished + len(self)
        share = f"{self._bad:,} of its {total:,} entries"
        if 2 * self._bad >= total:
            too_many = f" ({self.path} is refused for {share})" if self._bad > 1 else ""
            raise KifumillError(f"{self._first_faults[0]}{too_many}")
        for fault in self._first_faults[: indexing.NAMED_FAULTS]:
            log.warning("skipped %s", fault)
        log.warning("%s: left out %s as bad", self.path, share)

    def _report_opening(self) -> None:
        others = describe_kinds(self._passed_over)
        if not len(self):
            what = "only games that are already over" if self._finished else "no position"
            beside = (
                f", only files of other kinds ({others})" if others and not self._finished else ""
            )
            raise KifumillError(
                f"{self.path} holds {what}{beside}: give openings such as 'startpos moves 7g7f'"
            )
        if others:
            log.warning("%s: passed over files of other kinds: %s", self.path, others)
        if self._finished:
            log.warning(
                "%s: left out %d openings in which the game is already over",
                *(self.path, self._finished),
            )


def book_of(selfplay: SelfPlaySettings) -> OpeningBook | None:
    """The book that the settings name. None for the usual start."""
    if selfplay.openings:
        book = OpeningBook(selfplay.openings, selfplay.longest_game)
        book.set_order(selfplay.opening_order)
        return book
    if (order := selfplay.opening_order) != "random":
        raise KifumillError(
            f'selfplay.opening_order = "{order}" needs start positions: set selfplay.openings'
        )
    return None


def parse_position(line: str) -> Opening:
    """A USI `position` line or a bare SFEN, checked against the rules. Its game may be over."""
    return _opening(play_line(line))


def load_openings(
    path: str | os.PathLike[str], sample: int = MATCH_SAMPLE, seed: int = 0
) -> list[Opening]:
    """Every opening of a small book, in order. Of a large one, a `sample` chosen by `seed`."""
    book = OpeningBook(path)
    numbers: Sequence[int] = range(len(book))
    if len(book) > indexing.CHECKED_WHOLE:
        numbers = random.Random(seed).sample(numbers, min(sample, len(book)))
    openings = [book.get(number) or book.draw(random.Random(number).random()) for number in numbers]
    book.log_skipped()
    return openings


def match_openings(path: Path, pairs: int, seed: int, selfplay: SelfPlaySettings) -> list[Opening]:
    """For a match of so many pairs of games: as `load_openings`, or else likely lines."""
    if selfplay.opening_order == "likely":
        return LikelyLines(path).sample(pairs, seed, selfplay.max_plies)
    return load_openings(path, pairs, seed)


def require_room(moves: int, max_plies: int) -> None:
    """Refuse an opening of so many moves that none is left to play."""
    if moves >= max_plies:
        raise KifumillError(
            f"an opening has {moves} moves, which leaves none to play: "
            f"raise selfplay.max_plies from {max_plies}"
        )


def _opening(position: Position) -> Opening:
    return Opening(position.start_sfen, tuple(position.move_codes))


def _spot_check(roots: RootFile) -> None:
    """Refuse at once a file of another format, in which nearly every root would be skipped."""
    faults = []
    for check in range(_SPOT_CHECKS):
        try:
            roots.position(len(roots) * check // _SPOT_CHECKS)
        except BadRootError as fault:
            faults.append(fault)
    if len(faults) > _SPOT_CHECKS // 2:
        raise faults[0]
