"""The second socket to the trainer, which a download has so that no chunk delays an ack.

It is open only while a download lasts. The uplink's thread owns it.
"""

import zmq

from generator.delivery.connection import Connection
from generator.delivery.downloads import Downloads
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.transport import wire


class DownloadLink:
    """Carries `downloads`. After `patience` seconds with no chunk, it uses the first socket."""

    def __init__(self, downloads: Downloads, settings: DeliverySettings, patience: float) -> None:
        self._downloads, self._settings, self._patience = downloads, settings, patience
        self.connection: Connection | None = None
        self._heard = 0.0
        self._shares_socket = False

    def exchange(self, context: zmq.Context, main: Connection | None, now: float) -> None:
        """Take in chunks and ask for more. `main` is None until the trainer has greeted us."""
        if self.connection:
            if self.connection.has_reconnected():
                self._downloads.restart(now)
            for reply in self.connection.replies():
                self.receive(reply, now)
        if not (main and self._downloads.busy):
            self._heard, self._shares_socket = now, False
        elif now - self._heard > self._patience and not self._shares_socket:
            self._shares_socket = True  # as when the trainer has no descriptor to spare
            self._downloads.restart(now)
        fetches = self._downloads.due(now) if main else []
        if not self._downloads.busy or self._shares_socket:
            self.close()
        elif main and fetches and not self.connection:
            self.connection = Connection(context, main.address, self._settings)
        if route := self.connection or main:
            for fetch in fetches:
                route.send(fetch)

    def receive(self, reply: wire.Reply, now: float) -> None:
        """Take a chunk, from either socket."""
        if isinstance(reply, wire.Chunk):
            self._heard = now
            self._downloads.receive(reply, now)

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
