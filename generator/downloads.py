"""Keeping a worker up with its trainer's assignment and newest model. No socket, no clock.

The uplink's thread drives this. Only the two `take` methods are for other threads.
"""

import logging
from collections import deque
from typing import NamedTuple

from generator.transfers import Download, DownloadError, RetryTimer
from kifumill_core import wire
from kifumill_core.errors import KifumillError

log = logging.getLogger(__name__)


class Model(NamedTuple):
    generation: int
    data: bytes


class Downloads:
    def __init__(self, timer: RetryTimer) -> None:
        self._timer = timer
        self._download: Download | None = None
        self._generation: int | None = None  # of the download; None for an assignment
        self._have_assignment: wire.Parcel | None = None
        self._have_model: tuple[int, wire.Parcel] | None = None
        self._offer: wire.Welcome | None = None
        self._assignments: deque[wire.Assignment] = deque(maxlen=1)
        self._models: deque[Model] = deque(maxlen=1)

    @property
    def busy(self) -> bool:
        return self._download is not None

    def take_assignment(self) -> wire.Assignment | None:
        return self._assignments.pop() if self._assignments else None

    def take_model(self) -> Model | None:
        return self._models.pop() if self._models else None

    def offer(self, welcome: wire.Welcome) -> None:
        """A download under way is finished first, or a slow link might never finish any."""
        self._offer = welcome

    def due(self, now: float) -> list[wire.Fetch]:
        if self._download is None and self._offer:
            self._choose(self._offer)
        return self._download.due(now) if self._download else []

    def receive(self, chunk: wire.Chunk, now: float) -> None:
        if self._download is None:
            return
        try:
            data = self._download.receive(chunk, now)
        except DownloadError as error:
            log.warning("gave up a download, to start again with the newest: %s", error)
            self._download = self._offer = None
            return
        if data is None:
            return
        parcel, self._download = self._download.parcel, None
        if self._generation is None:
            self._assignments.append(_decode_assignment(data))
            self._have_assignment = parcel
        else:
            self._models.append(Model(self._generation, data))
            self._have_model = self._generation, parcel

    def restart(self, now: float) -> None:
        if self._download:
            self._download.restart(now)

    def _choose(self, offer: wire.Welcome) -> None:
        if offer.assignment != self._have_assignment:
            self._download, self._generation = Download(offer.assignment, self._timer), None
        elif offer.model and (offer.generation, offer.model) != self._have_model:
            self._download, self._generation = Download(offer.model, self._timer), offer.generation


def _decode_assignment(data: bytes) -> wire.Assignment:
    try:
        return wire.decode_assignment(data)
    except wire.WireError as error:
        raise KifumillError(
            f"cannot use the trainer's settings ({error}): install the same kifumill on both sides"
        ) from None
