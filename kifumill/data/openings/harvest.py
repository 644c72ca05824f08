"""Which lines have been tried and which are kept, in the folder from which a killed job goes on.

| file in `.OUT.openings` | holds |
|---|---|
| `state.json` | a `State`, whose format is also that of the other file |
| `piece-0` | a line of JSON for each `Verdict` |
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import msgspec

from kifumill.data.openings.lines import Line, Verdict
from kifumill.data.positions.work_folder import WorkFolder
from kifumill_core.system.versioned_json import DamagedFileError

STATE_FORMAT = 1


class Tally(msgspec.Struct):
    """What became of the lines that have been tried."""

    kept: int = 0
    unbalanced: int = 0
    repeats: int = 0
    """Lines that end in the same position as an earlier one."""
    over: int = 0
    """Lines at whose end the game is over."""

    @property
    def tried(self) -> int:
        return self.kept + self.unbalanced + self.repeats + self.over


class State(msgspec.Struct):
    """How far a job has come."""

    format: int
    job: str
    """A hash of all that decides which openings are found, and in what order."""
    seed: int
    model_given: bytes
    """The full path of `--model`."""
    model_file: bytes
    """The file that it stood for. A run folder may publish other models later."""
    tally: Tally = msgspec.field(default_factory=Tally)
    misses: int = 0
    """Lines that have been tried since the last that was kept."""
    size: int = 0
    """Of the file of verdicts, in bytes."""


class Harvest:
    """Takes lines in their order, so that what it keeps does not depend on how they are grouped.

    It is done at `count` openings, or once `patience` lines in a row have given none.
    """

    def __init__(
        self, folder: WorkFolder, state: State, count: int, max_score: int, patience: float
    ) -> None:
        self._folder, self._path, self.state = folder, folder.piece(0), state
        self._count, self._max_score, self._patience = count, max_score, patience
        self._path.touch()
        self._seen = {verdict.line.end for verdict in self._verdicts()}

    @property
    def is_done(self) -> bool:
        return self.state.tally.kept >= self._count or self.state.misses >= self._patience

    def lines_wanted(self) -> int:
        """How many more should be enough, at the rate so far."""
        tally = self.state.tally
        return math.ceil((self._count - tally.kept) * (tally.tried + 1) / (tally.kept + 1))

    def take(self, lines: Sequence[Line], judge: Callable[[list[Line]], list[Verdict]]) -> None:
        """Have the new positions judged, go through the lines until it is done, and save."""
        new: dict[str, Line] = {}
        for line in lines:
            if line.end and line.end not in self._seen:
                new.setdefault(line.end, line)
        verdicts = dict(zip(new, judge(list(new.values())), strict=True))
        with self._path.open("ab") as file:
            for line in lines:
                if self.is_done:
                    break
                if verdict := verdicts.pop(line.end, None):
                    file.write(msgspec.json.encode(verdict) + b"\n")
                    self._seen.add(line.end)
                self._count_in(line, verdict)
            self.state.size = file.tell()
        self._folder.save(self.state, [self._path])

    def openings(self) -> Iterator[Verdict]:
        """The first `count` that were kept."""
        return islice(filter(self._is_balanced, self._verdicts()), self._count)

    def _count_in(self, line: Line, verdict: Verdict | None) -> None:
        tally = self.state.tally
        self.state.misses += 1
        if not line.end:
            tally.over += 1
        elif verdict is None:
            tally.repeats += 1
        elif not self._is_balanced(verdict):
            tally.unbalanced += 1
        else:
            tally.kept += 1
            self.state.misses = 0

    def _is_balanced(self, verdict: Verdict) -> bool:
        return abs(verdict.score()) <= self._max_score

    def _verdicts(self) -> Iterator[Verdict]:
        with self._path.open("rb") as file:
            for text in file:
                try:
                    yield msgspec.json.decode(text, type=Verdict)
                except (msgspec.DecodeError, UnicodeError):
                    raise DamagedFileError(
                        f"{self._path} is damaged: delete its folder to start afresh"
                    ) from None
