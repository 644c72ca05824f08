"""Where a worker's trainer is."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked
from kifumill_core.transport import keys
from kifumill_core.transport.address import Address, read_notice


class Target:
    """What `--connect` names: a fixed address, or a run folder that says where its trainer is."""

    def __init__(self, text: str, settings: DeliverySettings) -> None:
        self._settings = settings
        self.folder = None if "://" in text else Path(text)
        self._fixed = None if self.folder else Address.parse(text)
        self._text = text
        self._report_time: int | None = None
        if self.folder and not self.folder.is_dir():
            _check_could_be_a_run(self.folder)
        if self._fixed and not (self._fixed.port and self._fixed.host != "0.0.0.0"):
            raise KifumillError(f"cannot connect to {text}: give the trainer's own host and port")
        if self._fixed:
            self._fixed.check_access(settings)
        if settings.keys:
            keys.own_keys(Path(settings.keys), "worker")
            keys.trainer_public_key(Path(settings.keys))

    def __str__(self) -> str:
        return self._text

    def address(self) -> Address | None:
        """None while the run folder names no trainer."""
        if self.folder is None:
            return self._fixed
        notice = read_notice(RunFolder(self.folder, ""))
        if notice is None:
            return None
        address = notice.address_from(socket.gethostname())
        address.check_access(self._settings)
        return address

    def is_served_at(self, address: Address) -> bool:
        """Whether the trainer at `address` serves this very folder, and not a copy of it.

        A copy of a live run names the original's address too. But nobody holds its collector's
        lock, and its collector's report never changes.
        """
        if self.folder is None:
            return True
        run = RunFolder(self.folder, "")
        is_served, notice = is_locked(run.collector_lock), read_notice(run)
        if notice is None or notice.address_from(socket.gethostname()) != address:
            return False
        if not is_served and notice.host != socket.gethostname():  # its lock may not show here
            with suppress(OSError), run.collector_report.open("rb") as report:
                earlier = self._report_time
                self._report_time = os.fstat(report.fileno()).st_mtime_ns
                is_served = earlier not in (None, self._report_time)
        if is_served:
            self._report_time = None
        return is_served


def _check_could_be_a_run(path: Path) -> None:
    if path.exists():
        raise KifumillError(f"{path} is a file: connect to a run folder or to tcp://HOST:PORT")
    host, _, port = str(path).rpartition(":")
    if host and port.isdigit():
        raise KifumillError(f"there is no folder {path}: for an address, write tcp://{path}")
