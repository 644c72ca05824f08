"""Disks that the chaos run can fill and hide: tmpfs mounts that only its own processes see."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
_INSIDE = "KIFUMILL_CHAOS_MOUNTS"


def enter_private_mounts() -> bool:
    """Start this program again with mounts of its own. False if this user may not."""
    if os.environ.get(_INSIDE):
        return True
    probe = ["env", *_PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "none", Path(__file__).parent]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        return False
    command = [*_PRIVATE_MOUNTS, sys.executable, *sys.orig_argv[1:]]
    os.execvpe(command[0], command, {**os.environ, _INSIDE: "1"})


@contextmanager
def mounted(folder: Path, megabytes: int) -> Iterator[None]:
    """An empty disk over `folder`, which hides what is there."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def disk(folder: Path, megabytes: int) -> Iterator[None]:
    """As `mounted`, but what it holds at the end is left in `folder`."""
    kept = folder.with_name(f"{folder.name}.kept")
    try:
        with mounted(folder, megabytes):
            try:
                yield
            finally:
                shutil.copytree(folder, kept)
    finally:
        kept.replace(folder)


@contextmanager
def filled(folder: Path) -> Iterator[None]:
    ballast = folder / "ballast"
    with ballast.open("wb", buffering=0) as file:
        for size in (1 << 20, 1 << 12):
            with suppress(OSError):
                while True:
                    file.write(bytes(size))
    try:
        yield
    finally:
        ballast.unlink()
