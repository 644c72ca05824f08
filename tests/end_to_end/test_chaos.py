"""The short form of `make chaos`, and proof that its audit and the soak's can fail."""

import dataclasses
import subprocess
import sys

import pytest

from kifumill_core.network.chainer.setup import chainer_installed
from scripts.checks import soak
from scripts.checks.chaos.__main__ import audit
from tests.delivery import SCRIPTS
from tests.games import random_game


@pytest.mark.slow
@pytest.mark.skipif(not chainer_installed(), reason="run `kifumill setup`")
def test_every_spooled_game_is_stored_once_through_every_kind_of_fault():
    command = [sys.executable, "-m", "scripts.checks.chaos", "--faults", "25"]
    result = subprocess.run(
        command, cwd=SCRIPTS.parents[1], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "link cuts: 1" in result.stdout
    assert "restores: 1" in result.stdout


def test_the_audit_finds_each_kind_of_loss():
    a, b = random_game(1), random_game(2)
    begun = dataclasses.replace(a, move_codes=a.move_codes[:5])
    assert audit([a.id], [a], [begun, b], [b]) == []
    for arguments, problem in [
        (([a.id, b.id], [a], [], []), "spooled but not stored"),
        (([a.id], [a, b], [], []), "stored but never spooled"),
        (([a.id], [a, a], [], []), "stored twice"),
        (([a.id, a.id], [a], [], []), "spooled twice"),
        (([a.id], [a], [], [begun]), "both stored and unfinished"),
        (([a.id], [a], [b], []), "not played on"),
        (([a.id], [a], [dataclasses.replace(b, id=a.id)], []), "not played on"),
    ]:
        (found,) = audit(*arguments)
        assert problem in found


def test_the_soak_forgives_warm_up_but_not_a_trend():
    def is_flat(measure, values):
        return soak.judge([{("worker", measure): value} for value in values])[0][-1]

    assert is_flat(soak.MEMORY, [min(100 + 10 * step, 300) for step in range(60)])
    assert not is_flat(soak.MEMORY, range(200, 260))
    assert not is_flat(soak.FILES, [20 + step // 5 for step in range(60)])
    assert not is_flat(soak.SPEED, range(100, 40, -1))
    assert not is_flat(soak.SPEED, [0] * 60)
