"""The workers' keys that a collector admits, which may come and go while it runs.

pyzmq's authenticator calls `callback` on its thread, and the gate calls `has_revoked` on its own.
"""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from kifumill_core.system.errors import KifumillError
from kifumill_core.system.logs import warn_once
from kifumill_core.transport import keys

log = logging.getLogger(__name__)


class KeyList:
    """`folder` holds the trainer's keys. `refuse` is told of each key that is turned away.

    A refused worker exits, so a passing read error must not refuse one. A folder or a key that
    cannot be read keeps the content that it had when it was last read.
    """

    def __init__(self, folder: Path, refuse: Callable[[str], None]) -> None:
        self._folder, self._refuse = folder, refuse
        self._lock = threading.Lock()
        self._listed: dict[Path, bytes] = {}
        self._admitted: set[bytes] = set()
        self._absent: set[bytes] = set()  # of those, at the last `has_revoked`
        self._read()

    def callback(self, domain: str, key: bytes) -> bool:
        """Whether a worker that connects with this public key is let in."""
        with self._lock:
            if key in self._read():
                self._admitted.add(key)
                return True
        self._refuse(f"key {key.decode()}, which is not in {self._folder}/allowed")
        return False

    def has_revoked(self) -> bool:
        """True once for a key that was let in, and has been off the list at two calls in a row.

        At one call alone, its file may only be on its way to being replaced.
        """
        with self._lock:
            absent = self._admitted - self._read()
            revoked = absent & self._absent
            self._admitted -= revoked
            self._absent = absent - revoked
        if revoked:
            log.info("a key has left %s/allowed: every worker must connect again", self._folder)
        return bool(revoked)

    def _read(self) -> set[bytes]:
        try:
            paths = keys.allowed_files(self._folder)
        except OSError as error:
            warn_once(log, f"going on with the keys that were last listed: {error}")
        else:
            self._listed = {path: key for path in paths if (key := self._read_key(path))}
        return set(self._listed.values())

    def _read_key(self, path: Path) -> bytes | None:
        try:
            return keys.read_keys(path)[0]
        except OSError as error:
            warn_once(log, f"cannot read a worker's key: {error}")
            return self._listed.get(path)
        except KifumillError as error:
            warn_once(log, str(error))
            return None
