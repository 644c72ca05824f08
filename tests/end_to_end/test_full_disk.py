"""A whole run, logs and spools included, on a disk that fills up and is cleared."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from kifumill import read_games
from kifumill_core.network.chainer.setup import chainer_installed
from scripts.checks.harness import TINY, Command, status_of

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
MOUNT = 'mount -t tmpfs -o size=32m none "$0"'


def fill(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC


def fill_and_clear(disk):
    run, ballast = disk / "run", disk / "ballast"
    with Command(disk.parent / "run.log", "run", TINY, "--dir", run) as launcher:
        launcher.until(lambda: status_of(run).generation, "a learned model")
        fill(ballast)
        launcher.until_it_says("play is paused")
        assert "No space left on device" in launcher.output
        launcher.children()["collector"].kill()
        launcher.until_it_says("collecting games at", times=2)
        paused = status_of(run)
        ballast.unlink()
        launcher.until_it_says("play goes on")
        launcher.until(lambda: status_of(run).games > paused.games + 20, "more games")
        launcher.until(lambda: status_of(run).generation > paused.generation, "another model")
        assert launcher.stop() == 0, launcher.output
        assert "Traceback" not in launcher.output, launcher.output
    assert "stopping" in (run / "logs" / "trainer.log").read_text()
    ids = [game.id for game in read_games(run)]
    assert len(set(ids)) == len(ids) == status_of(run).games
    with Command(disk.parent / "verify.log", "verify", run) as verify:
        assert verify.wait() == 0, verify.output


@pytest.mark.slow
@pytest.mark.skipif(not chainer_installed(), reason="run `kifumill setup`")
def test_a_full_disk_pauses_the_run_until_there_is_room(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    probe = ["env", *PRIVATE_MOUNTS, "sh", "-c", MOUNT, disk]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("this user may not mount a private tmpfs")
    inside = f'{MOUNT} && exec "$1" -m tests.end_to_end.test_full_disk "$0"'
    command = [*PRIVATE_MOUNTS, "sh", "-c", inside, disk, sys.executable]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


if __name__ == "__main__":
    fill_and_clear(Path(sys.argv[1]))
