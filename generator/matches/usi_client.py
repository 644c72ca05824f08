"""Another program's USI engine as a player. One process moves in many games by turns."""

import logging
import os
import select
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from generator.matches.referee import MatchGame, MoveQueue, NoMove, Reply
from kifumill_core.formats.usi_lines import format_usi_line
from kifumill_core.shogi.notation import move_from_usi
from kifumill_core.system.errors import KifumillError

START_SECONDS = 300.0
"""Some engines compile kernels or build a TensorRT engine before `readyok`."""
MOST_FAILURES_IN_A_ROW = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSpec:
    """How to start an engine, and how to ask it for a move."""

    command: tuple[str, ...]
    go: str
    """What follows `go`."""
    options: dict[str, str] = field(default_factory=dict)


class EngineError(KifumillError):
    """The engine exited, or did not answer in time."""


class EngineProcess:
    """A running engine that has said `readyok`. Setting `cancelled` ends any wait for it."""

    def __init__(self, spec: EngineSpec, cancelled: threading.Event) -> None:
        self._spec, self._unread, self.cancelled = spec, b"", cancelled
        try:
            self._process = subprocess.Popen(
                spec.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # so that a wrapper script's children end with it
            )
        except OSError as error:
            raise EngineError(
                f"cannot start {spec.command[0]} ({error.strerror}): check the engine's command"
            ) from None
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

    def best_move(self, position: str, seconds: float) -> str:
        lines = self._exchange(f"position {position}\ngo {self._spec.go}", "bestmove", seconds)
        return [*lines[-1].split(), ""][1]

    def _send(self, text: str) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(f"{text}\n".encode(errors="surrogateescape"))
        except BrokenPipeError:
            raise EngineError("exited") from None

    def _exchange(self, question: str, last_word: str, seconds: float) -> list[str]:
        """The lines up to the one that begins with `last_word`."""
        assert self._process.stdout
        self._send(question)
        deadline, lines = time.monotonic() + seconds, []
        while time.monotonic() < deadline and not self.cancelled.is_set():
            line, newline, rest = self._unread.partition(b"\n")
            if newline:
                self._unread = rest
                if not line.startswith(b"info"):
                    lines.append(line.decode(errors="replace").strip())
                    if lines[-1].split()[:1] == [last_word]:
                        return lines
            elif select.select([self._process.stdout], [], [], 0.1)[0]:
                if not (data := self._process.stdout.read(1 << 16)):
                    raise EngineError(f"exited before {last_word}")
                self._unread += data
        raise EngineError(f"gave no {last_word} in {seconds:g} s")

    def close(self) -> None:
        with self._process, suppress(ProcessLookupError):  # leaving closes the pipes and reaps
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)


class EnginePlayer:
    """Starts its engine at once, and again after each failure. Close it after the match."""

    def __init__(self, spec: EngineSpec, move_seconds: float, stop: threading.Event) -> None:
        self._spec, self._move_seconds, self._failures = spec, move_seconds, 0
        self._engine: EngineProcess | None = EngineProcess(spec, stop)

    def play(self, queue: MoveQueue) -> None:
        if self._engine:
            self._engine.cancelled = queue.closed
        while game := queue.take():
            hopeless = self._failures >= MOST_FAILURES_IN_A_ROW
            queue.replies.put(Reply(game, NoMove.FAILS if hopeless else self._move(game, queue)))

    def _move(self, game: MatchGame, queue: MoveQueue) -> int | NoMove:
        line = format_usi_line(game.position.start_sfen, game.position.move_codes)
        try:
            self._engine = self._engine or EngineProcess(self._spec, queue.closed)
            answer = self._engine.best_move(line.removeprefix("position "), self._move_seconds)
        except EngineError as error:
            self.close()
            self._failures += 1
            if not queue.closed.is_set():
                log.warning("game %d is discarded: the engine %s", game.number + 1, error)
            if self._failures == MOST_FAILURES_IN_A_ROW:
                log.warning("%s keeps failing: its other games go too", self._spec.command[0])
            return NoMove.FAILS
        self._failures = 0
        try:
            return NoMove.RESIGNS if answer == "resign" else move_from_usi(answer)
        except KifumillError:
            return NoMove.FOULS  # `win` too: the referee has already made any true declaration

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
