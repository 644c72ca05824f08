"""Another program's USI engine as a player. One process moves in many games by turns."""

import logging
import math
import os
import re
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from generator.matches.last_words import LastWords
from generator.matches.referee import MatchGame, MoveQueue, NoMove, Reply
from kifumill_core.formats.scores import CERTAIN, LONGEST_MATE, to_values
from kifumill_core.formats.text.usi_lines import format_usi_line
from kifumill_core.records.values import MATE
from kifumill_core.shogi.notation import move_from_usi
from kifumill_core.shogi.position import Position
from kifumill_core.system.errors import KifumillError

START_SECONDS = 300.0
"""Some engines compile kernels or build a TensorRT engine before `readyok`."""
MOST_FAILURES_IN_A_ROW = 10

_FLAG_OR_NUMBER = re.compile(r"--?\w[\w-]*(?:=\d+)?|\d+")
_SCORE = re.compile(r"\bscore\s+(?:cp\s+([-+]?\d{1,12})|mate\s+([-+]?))")
_EXACT_SCORE = re.compile(
    r"\bscore\s+(?:cp\s+([-+]?\d{1,12})|mate\s+(?=[-+]|\d*[1-9])([-+]?)(\d{0,12}))(?!\S)"
)
_BOUND = re.compile(r"\b(?:lower|upper)bound\b")
_FIRST_MOVE = re.compile(r"\bpv\s+(\S+)")
_LESSER_LINE = re.compile(r"\bmultipv\s+(?!1\b)")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSpec:
    """How to start an engine, and how to ask it for a move."""

    command: tuple[str, ...]
    go: str
    """What follows `go`."""
    options: dict[str, str] = field(default_factory=dict)
    is_installed: bool = False
    """A system package finds its files from any folder."""
    variables: dict[str, str] = field(default_factory=dict)
    """Added to its environment."""

    def own_folder(self) -> Path | None:
        """The program's folder, in which GUIs start it and where it may look for its files.

        None if it is to start in the current folder: it is named without a path, or an argument or
        an option may name a file from here.
        """
        program, *arguments = self.command
        names_a_file = not all(map(_FLAG_OR_NUMBER.fullmatch, arguments)) or any(
            value and not value.startswith("/") and os.path.lexists(value)
            for value in self.options.values()
        )
        if self.is_installed or names_a_file or "/" not in program:
            return None
        return Path(program).absolute().parent


class EngineError(KifumillError):
    """The engine exited, or did not answer in time."""


class Answer(NamedTuple):
    """An engine's turn."""

    word: str
    """What followed `bestmove`."""
    value: float
    """Its score as the mover's chance to win, or NaN if it gave none."""
    position_score: int | None
    """As in `ScoreNotes`."""

    @property
    def code(self) -> int | None:
        """The move as an Apery code, or None if the word is no move."""
        try:
            return move_from_usi(self.word)
        except KifumillError:
            return None


class ScoreNotes:
    """Keeps the latest scores from one search's `info` lines."""

    def __init__(self) -> None:
        self._by_move: dict[str, float] = {}
        self._best = math.nan
        self.position_score: int | None = None
        """The best line's latest score that is no mere bound, in the engine's own units.

        A mate is `MATE` less any plies that the engine gave, and no other score reaches `CERTAIN`.
        """

    def read(self, line: str) -> None:
        line = line.partition(" string")[0]
        if not (found := _SCORE.search(line)):
            return
        score = float(found[1] or (-CERTAIN if found[2] == "-" else CERTAIN))
        if first := _FIRST_MOVE.search(line):
            self._by_move[first[1]] = score
        if not _LESSER_LINE.search(line):
            self._best = score
            if (exact := _EXACT_SCORE.search(line)) and not _BOUND.search(line):
                self.position_score = _whole_score(*exact.groups())

    def score_of(self, move: str) -> float:
        """For the mover. An engine at a low skill level may play one of its lesser lines."""
        return self._by_move.get(move, self._best)


def _whole_score(centipawns: str | None, sign: str, plies: str) -> int:
    if centipawns:
        return max(1 - CERTAIN, min(int(centipawns), CERTAIN - 1))
    score = MATE - min(int(plies or 0), LONGEST_MATE)
    return -score if sign == "-" else score


class EngineRunner:
    """One process of an engine, started again after each failure. For one thread. Close it.

    Setting `cancelled` ends any wait for the engine.
    """

    def __init__(self, spec: EngineSpec, move_seconds: float, cancelled: threading.Event) -> None:
        self._spec, self._move_seconds, self.cancelled = spec, move_seconds, cancelled
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the engine unless it is running, and wait for `readyok`. Raises EngineError."""
        if self._process:
            return
        spec, self._unread = self._spec, b""
        self._scores, self._last_words = ScoreNotes(), LastWords()
        (program, *arguments), folder = spec.command, spec.own_folder()
        try:
            self._process = subprocess.Popen(
                [folder / Path(program).name if folder else program, *arguments],
                cwd=folder,
                env={**os.environ, **spec.variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,  # so that a wrapper script's children end with it
            )
        except OSError as error:
            raise EngineError(
                f"cannot start {spec.command[0]} ({error.strerror}): check the engine's command"
            ) from None
        assert self._process.stdout and self._process.stderr
        self._errors = self._process.stderr
        self._pipes = [self._process.stdout, self._errors]
        try:
            self._greet()
        except KifumillError as error:
            self.close()
            raise EngineError(f"{spec.command[0]} {error}") from None

    def _greet(self) -> None:
        try:
            lines = self._exchange("usi", "usiok", START_SECONDS)
            offered = [
                line.removeprefix("option name ").partition(" type ")[0]
                for line in lines
                if line.startswith("option name ")
            ]
            for name, value in self._spec.options.items():
                if name not in offered and not name.startswith("USI_"):
                    raise KifumillError(f"has no option {name!r}: it has {', '.join(offered)}")
                self._send(f"setoption name {name} value {value}")
            self._exchange("isready", "readyok", START_SECONDS)
            self._send("usinewgame")
        except EngineError as error:
            raise KifumillError(f"{error}: run it by hand to see that it speaks USI") from None

    def ask(self, position: Position) -> Answer:
        """The engine's turn. Raises EngineError if it exits or takes too long."""
        return self.ask_line(format_usi_line(position.start_sfen, position.move_codes))

    def ask_line(self, line: str) -> Answer:
        """The same for a whole `position` command."""
        self.start()
        self._scores = ScoreNotes()
        try:
            lines = self._exchange(f"{line}\ngo {self._spec.go}", "bestmove", self._move_seconds)
        except EngineError:
            self.close()
            raise
        word = [*lines[-1].split(), ""][1]
        value = float(to_values(self._scores.score_of(word)))
        return Answer(word, value, self._scores.position_score)

    def _send(self, text: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # it has exited, and what it said last is still to be read
            self._process.stdin.write(f"{text}\n".encode(errors="surrogateescape"))

    def _exchange(self, question: str, last_word: str, seconds: float) -> list[str]:
        """The lines up to the one that begins with `last_word`."""
        self._send(question)
        deadline, lines = time.monotonic() + seconds, []
        while time.monotonic() < deadline and not self.cancelled.is_set():
            raw, newline, rest = self._unread.partition(b"\n")
            if newline:
                self._unread, line = rest, raw.decode(errors="replace").strip()
                self._last_words.note_line(line)
                if line.startswith("info"):
                    self._scores.read(line)
                else:
                    lines.append(line)
                    if line.split()[:1] == [last_word]:
                        self._last_words = LastWords()
                        return lines
            elif not self._receive():
                self._last_words.note_line(raw.decode(errors="replace"))
                raise EngineError(f"exited before {last_word}{self._last_words.quoted()}")
        raise EngineError(f"gave no {last_word} in {seconds:g} s{self._last_words.quoted()}")

    def _receive(self) -> bool:
        """Wait a moment for more output. False at its end, once standard error has been read."""
        ready = select.select(self._pipes, [], [], 0.1)[0]
        if (errors := self._errors) in ready:
            if data := errors.read(1 << 16):
                self._last_words.note_errors(data)
            else:
                self._pipes.remove(errors)
        if self._pipes[0] not in ready:
            return True
        self._unread += (data := self._pipes[0].read(1 << 16))
        return bool(data) or errors in ready

    def close(self) -> None:
        """Kill the engine, if it is running."""
        process, self._process = self._process, None
        if process:
            with process, suppress(ProcessLookupError):  # leaving closes the pipes and reaps
                os.killpg(process.pid, signal.SIGKILL)


class EnginePlayer(EngineRunner):
    """A match's player, which starts its engine at once. Close it after the match."""

    def __init__(self, spec: EngineSpec, move_seconds: float, stop: threading.Event) -> None:
        super().__init__(spec, move_seconds, stop)
        self._failures = 0  # in a row
        self.start()

    def play(self, queue: MoveQueue) -> None:
        self.cancelled = queue.closed
        while game := queue.take():
            hopeless = self._failures >= MOST_FAILURES_IN_A_ROW
            queue.replies.put(Reply(game, NoMove.FAILS) if hopeless else self._reply(game, queue))

    def _reply(self, game: MatchGame, queue: MoveQueue) -> Reply:
        try:
            answer = self.ask(game.position)
        except EngineError as error:
            self._failures += 1
            if not queue.closed.is_set():
                log.warning("game %d is discarded: the engine %s", game.number + 1, error)
            if self._failures == MOST_FAILURES_IN_A_ROW:
                log.warning("%s keeps failing: its other games go too", self._spec.command[0])
            return Reply(game, NoMove.FAILS)
        self._failures = 0
        if answer.word == "resign":
            return Reply(game, NoMove.RESIGNS)
        if answer.word == "win":
            return Reply(game, NoMove.DECLARES)
        return Reply(game, NoMove.FOULS if answer.code is None else answer.code, answer.value)
