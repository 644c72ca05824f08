"""What an engine said just before it failed, which is often the only sign of the cause."""

from collections import deque

from kifumill_core.system.errors import brief

_PROTOCOL = ("id", "option", "usiok", "readyok", "bestmove", "info")
_KEPT_LINES = 2  # a C++ exception takes two
_KEPT_BYTES = 4096


class LastWords:
    """Keeps the end of an engine's standard error, and of its remarks on standard output."""

    def __init__(self) -> None:
        self._remarks: deque[str] = deque(maxlen=_KEPT_LINES)
        self._errors = b""

    def note_line(self, line: str) -> None:
        """A line of standard output. It counts if it is an `info string`, or no USI at all."""
        if line.startswith("info string "):
            self._remarks.append(line.removeprefix("info string "))
        elif line.strip() and line.split(maxsplit=1)[0] not in _PROTOCOL:
            self._remarks.append(line)

    def note_errors(self, data: bytes) -> None:
        """The next bytes of standard error."""
        self._errors = (self._errors + data)[-_KEPT_BYTES:]

    def quoted(self) -> str:
        """To end a one-line message with. Empty if the engine said nothing."""
        errors = [*filter(str.strip, self._errors.decode(errors="replace").splitlines())]
        lines = dict.fromkeys(line.strip() for line in [*self._remarks, *errors[-_KEPT_LINES:]])
        said = ", ".join(repr(brief(line, 200)) for line in lines)
        return f" after saying {said}" if said else ""
