"""Keeping a worker up with its trainer's assignment and newest model. No socket, no clock.

The uplink's thread drives this. Only the two `take` methods are for other threads.
"""

import logging
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from generator.delivery.local_sources import LocalSources, Turn
from generator.delivery.transfers import Download, DownloadError, RetryTimer
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport import wire
from kifumill_core.transport.assignment import Assignment, decode_assignment

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0


class Model(NamedTuple):
    """An ONNX file's bytes, with its number in the run."""

    generation: int
    data: bytes


class Downloads:
    """Takes each `Welcome` and `Chunk`, and gives the `Fetch`es that are `due`."""

    def __init__(self, timer: RetryTimer, sources: LocalSources | None = None) -> None:
        self._timer = timer
        self._sources = sources
        self._look: Future[bytes | Turn] | None = None
        self._next_look = 0.0
        self._is_ours = False  # to download, since it is not to be had on this node
        self._download: Download | None = None
        self._generation: int | None = None  # of the download; None for an assignment
        self._have_assignment: wire.FileOffer | None = None
        self._have_model: tuple[int, wire.FileOffer] | None = None
        self._welcome: wire.Welcome | None = None
        self._assignments: deque[Assignment] = deque(maxlen=1)
        self._models: deque[Model] = deque(maxlen=1)

    @property
    def busy(self) -> bool:
        """Whether chunks are wanted from the trainer."""
        return self._download is not None and self._is_ours

    def take_assignment(self) -> Assignment | None:
        """The trainer's settings and openings, if new ones have come since the last call."""
        return self._assignments.pop() if self._assignments else None

    def take_model(self) -> Model | None:
        """The newest model since the last call, if any. Only its hash has been checked."""
        return self._models.pop() if self._models else None

    def welcome(self, welcome: wire.Welcome) -> None:
        """Note what the trainer offers now.

        A download under way is finished first. Otherwise a slow link might never finish any.
        """
        self._welcome = welcome

    def due(self, now: float) -> list[wire.Fetch]:
        """The requests to send now. `now` is in monotonic seconds, here and below."""
        if self._download is None and self._welcome:
            self._choose(self._welcome)
        if self._download and self._sources:
            self._look_locally(self._sources, self._download.offer, now)
        return self._download.due(now) if self._download and self._is_ours else []

    def receive(self, chunk: wire.Chunk, now: float) -> None:
        """Take in a chunk. One that is not the next is ignored."""
        if self._download is None or not self._is_ours:
            return
        try:
            data = self._download.receive(chunk, now)
        except DownloadError as error:
            log.warning("gave up a download, to start again with the newest: %s", error)
            self._download = self._welcome = data = None
        if self._sources and (data or self._download is None):
            self._sources.finish(data)
        if data and self._download:
            self._complete(self._download.offer, data)

    def restart(self, now: float) -> None:
        """Ask again for whatever was on its way, after a new connection."""
        if self._download:
            self._download.restart(now)
        if self._sources:
            self._sources.be_patient()

    def _look_locally(self, sources: LocalSources, offer: wire.FileOffer, now: float) -> None:
        if self._look and self._look.done():
            answer, self._look = self._look.result(), None
            self._is_ours, self._next_look = answer is Turn.DOWNLOAD, now + _LOOK_SECONDS
            if isinstance(answer, bytes):
                self._complete(offer, answer)
        elif self._look is None and now >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            if self._is_ours:
                sources.show_life()
            else:
                self._look = sources.look(offer, self._generation)

    def _complete(self, offer: wire.FileOffer, data: bytes) -> None:
        self._download = None
        if self._generation is None:
            self._assignments.append(_decode_assignment(data))
            self._have_assignment = offer
        else:
            self._models.append(Model(self._generation, data))
            self._have_model = self._generation, offer

    def _choose(self, welcome: wire.Welcome) -> None:
        if welcome.assignment != self._have_assignment:
            self._download, self._generation = Download(welcome.assignment, self._timer), None
        elif welcome.model and (welcome.generation, welcome.model) != self._have_model:
            self._download = Download(welcome.model, self._timer)
            self._generation = welcome.generation
        self._is_ours, self._next_look = self._sources is None, 0.0


def _decode_assignment(data: bytes) -> Assignment:
    try:
        return decode_assignment(data)
    except wire.WireError as error:
        raise KifumillError(
            f"cannot use the trainer's settings ({error}): install the same kifumill on both sides"
        ) from None
