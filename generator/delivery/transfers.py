"""When to send a game batch or a download's request, and when again. No socket, no clock."""

import hashlib
import io
import random
from collections.abc import Sequence

from kifumill_core.transport import wire

WINDOW_GAME_BATCHES = 8
WINDOW_BYTES = 1 << 20
WINDOW_CHUNKS = 4
_MOST_BACKOFF = 8


class RetryTimer:
    """Runs out after a time without progress. Jitter keeps a cluster from resending in step."""

    def __init__(self, seconds: float, rng: random.Random | None = None) -> None:
        self._seconds = seconds
        self._rng = rng or random.Random()
        self._backoff = 1
        self._deadline = 0.0

    def start(self, now: float) -> None:
        """Begin to wait. `now` is in monotonic seconds, here and below."""
        self._deadline = now + self._seconds * self._backoff * self._rng.uniform(0.75, 1.25)

    def progress(self, now: float) -> None:
        """Begin again at the shortest wait."""
        self._backoff = 1
        self.start(now)

    def runs_out(self, now: float) -> bool:
        """Whether the wait is over. If so, the next is longer."""
        if now < self._deadline:
            return False
        self._backoff = min(2 * self._backoff, _MOST_BACKOFF)
        return True


class SendWindow:
    """Go-back-N over the head of the outbox: the collector takes a stream only in order."""

    def __init__(self, timer: RetryTimer) -> None:
        self._timer = timer
        self._in_flight: set[wire.GameBatchId] = set()

    def due(
        self, head: Sequence[tuple[wire.GameBatchId, int]], now: float
    ) -> list[tuple[wire.GameBatchId, int]]:
        """Of the outbox's first batches and their sizes, those to send, with their `oldest`."""
        if self._in_flight and self._timer.runs_out(now):
            self._in_flight.clear()
        if not self._in_flight:
            self._timer.start(now)
        due = []
        oldest: dict[bytes, int] = {}
        room = WINDOW_BYTES
        for batch_id, size in head[:WINDOW_GAME_BATCHES]:
            if room <= 0:
                break
            room -= size
            oldest.setdefault(batch_id.stream, batch_id.sequence)
            if batch_id not in self._in_flight:
                self._in_flight.add(batch_id)
                due.append((batch_id, oldest[batch_id.stream]))
        return due

    def acknowledged(self, batch_id: wire.GameBatchId, now: float) -> None:
        """Make room for the next game batch."""
        if batch_id in self._in_flight:
            self._in_flight.remove(batch_id)
            self._timer.progress(now)

    def restart(self, now: float) -> None:
        """After a new connection, which knows nothing of what was on its way."""
        self._in_flight.clear()
        self._timer.progress(now)


class DownloadError(Exception):
    """The file is gone, or did not match its hash."""


class Download:
    """Pulls one file in order, a few chunks ahead. It picks up where a cut left it."""

    def __init__(self, offer: wire.FileOffer, timer: RetryTimer) -> None:
        self.offer = offer
        self._timer = timer
        self._data = io.BytesIO()  # which gives its bytes without a copy
        self._hash = hashlib.sha256()
        self._received = 0
        self._asked = 0

    def due(self, now: float) -> list[wire.Fetch]:
        """The chunks to ask for now."""
        if self._asked > self._received and self._timer.runs_out(now):
            self._asked = self._received
        if self._asked == self._received:
            self._timer.start(now)
        end = min(self.offer.size, self._received + WINDOW_CHUNKS * wire.CHUNK_BYTES)
        offsets = range(self._asked, end, wire.CHUNK_BYTES)
        self._asked = max(self._asked, end)
        return [wire.Fetch(self.offer.sha256, offset) for offset in offsets]

    def receive(self, chunk: wire.Chunk, now: float) -> bytes | None:
        """The whole file, once this chunk completes it."""
        if (chunk.sha256, chunk.offset) != (self.offer.sha256, self._received):
            return None
        if len(chunk.data) != min(wire.CHUNK_BYTES, self.offer.size - self._received):
            raise DownloadError("the trainer no longer has it")
        self._data.write(chunk.data)
        self._hash.update(chunk.data)
        self._received += len(chunk.data)
        self._asked = max(self._asked, self._received)
        self._timer.progress(now)
        if self._received < self.offer.size:
            return None
        if self._hash.digest() != self.offer.sha256:
            raise DownloadError("it does not match its hash")
        return self._data.getvalue()

    def restart(self, now: float) -> None:
        """Ask again for whatever was on its way, after a new connection."""
        self._asked = self._received
        self._timer.progress(now)
