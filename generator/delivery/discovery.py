"""Finding out which run a trainer serves, which a worker must know before it picks a spool."""

import logging
import threading
import time
from contextlib import closing

import zmq

from generator.delivery.connection import Connection
from generator.delivery.target import Target
from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.transport import wire

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 5.0


def identify_run(target: str, settings: DeliverySettings, stop: threading.Event) -> str | None:
    """The id of the run at an address or in a folder, however long it takes. None if stopped."""
    trainer = Target(target, settings)
    told = False
    with zmq.Context() as context:
        while not stop.is_set():
            if trainer.folder and (trainer.folder / "run.json").exists():
                return RunFolder.open(trainer.folder).id
            if not trainer.folder and (address := trainer.address()):
                with closing(Connection(context, address, settings)) as connection:
                    if run_id := _ask_run(connection, stop):
                        return run_id
            if not told and not stop.is_set():
                log.warning("waiting for a trainer at %s", trainer)
                told = True
            stop.wait(4 * _POLL_SECONDS)
    return None


def _ask_run(connection: Connection, stop: threading.Event) -> str | None:
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline and not stop.wait(_POLL_SECONDS):
        if connection.has_reconnected():
            connection.send(wire.Hello())
        connection.check_trainer_key()
        for reply in connection.replies():
            if isinstance(reply, wire.Welcome):
                return reply.run
    return None
