"""CURVE keys, as ZeroMQ certificate files in a folder.

A trainer needs `trainer.key_secret` and `allowed/`, the public keys of the workers that it admits.
A worker needs `worker.key_secret` and `trainer.key`.
"""

import os
import secrets
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.auth import certs
from zmq.utils import z85

from kifumill_core.config.delivery import DeliverySettings
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_there
from kifumill_core.transport.address import Address

_KEY_LETTERS = 40


class KeyPair(NamedTuple):
    """Each key is 40 letters of Z85."""

    public: bytes
    secret: bytes


def create_keys(folder: Path) -> None:
    """Keys for a trainer, and one worker key that it admits."""
    _claim(folder)
    _create_pair(folder, "trainer")
    (folder / "allowed").mkdir(mode=0o700, exist_ok=True)  # whoever can write here gets in
    _create_pair(folder, "worker").rename(folder / "allowed" / "worker.key")


def create_worker_keys(folder: Path, trainer_folder: Path) -> Path:
    """One more worker key for an existing trainer. Returns its entry in the trainer's list."""
    trainer_public_key(trainer_folder)
    if not (trainer_folder / "allowed").is_dir():
        raise KifumillError(f"{trainer_folder} has no `allowed` folder: name the trainer's keys")
    _claim(folder)
    shutil.copyfile(trainer_folder / "trainer.key", folder / "trainer.key")
    entry = trainer_folder / "allowed" / f"{folder.resolve().name}-{secrets.token_hex(2)}.key"
    shutil.move(_create_pair(folder, "worker"), entry)
    return entry


def own_keys(folder: Path, role: str) -> KeyPair:
    """The pair of a `role`, which is "trainer" or "worker"."""
    path = folder / f"{role}.key_secret"
    public, secret = _load(path)
    if secret is None or zmq.curve_public(secret) != public:
        raise KifumillError(f"{path} holds no matching pair of keys: copy it again")
    return KeyPair(public, secret)


def trainer_public_key(folder: Path) -> bytes:
    """The key by which a worker recognises its trainer."""
    return _load(folder / "trainer.key")[0]


def check_bind(bind: str, settings: DeliverySettings) -> Address:
    """Raise unless a trainer may serve the address with these settings. Opens no socket."""
    address = Address.parse(bind)
    address.check_access(settings)
    if settings.keys:
        own_keys(Path(settings.keys), "trainer")
    return address


def allowed_files(folder: Path) -> list[Path]:
    """The files of the keys that a trainer admits. Raises OSError if its keys are out of reach."""
    if not is_there(folder / "allowed"):
        (folder / "trainer.key_secret").stat()  # raises if the whole mount is gone
        return []
    return [path for path in (folder / "allowed").iterdir() if path.suffix == ".key"]


def _claim(folder: Path) -> None:
    if any(folder.glob("*.key*")):
        raise KifumillError(f"{folder} holds keys already, which stay: name a new folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def _create_pair(folder: Path, role: str) -> Path:
    """Returns the public key's file."""
    # pyzmq would create the secret readable by all, but it keeps the mode of a file that exists.
    os.close(os.open(folder / f"{role}.key_secret", os.O_CREAT | os.O_EXCL, 0o600))
    return Path(certs.create_certificates(folder, role)[0])


def _load(path: Path) -> tuple[bytes, bytes | None]:
    if not path.is_file():
        raise KifumillError(f"{path} is missing: make keys with `kifumill keys DIR`")
    try:
        return read_keys(path)
    except OSError as error:
        raise KifumillError(f"{path} cannot be read ({error.strerror}): check its owner") from None


def read_keys(path: Path) -> tuple[bytes, bytes | None]:
    """A file's public key, and its secret key if it has one.

    Raises OSError if the file cannot be read, and KifumillError if it holds no key.
    """
    try:
        public, secret = certs.load_certificate(path)
    except (ValueError, IndexError):
        public, secret = b"", None
    if not _is_key(public) or not (secret is None or _is_key(secret)):
        raise KifumillError(f"{path} is not a CURVE key: copy it again")
    return public, secret


def _is_key(text: bytes) -> bool:
    if len(text) != _KEY_LETTERS or text.strip(z85.Z85CHARS):
        return False
    try:
        z85.decode(text)
    except struct.error:  # five letters can spell more than 32 bits
        return False
    return True
