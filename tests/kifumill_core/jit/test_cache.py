import os
import subprocess
import sys

import pytest

from kifumill_core.jit import routine

PROGRAM = """
import sys
from numba.core import event
from kifumill_core.jit import inline, kernel, routine

@routine
def half(x):
    return x // 2

@inline
def whole(x):
    return half(2 * x)

@routine
def twice(x):
    return 2 * whole(x)

@kernel
def double(x):
    return twice(x)

@kernel
def triple(x):
    return twice(x) + half(2 * x)

with event.install_recorder("numba:run_pass") as passes:
    print(globals()[sys.argv[1]](21), *{each.data["qualname"] for _, each in passes.buffer})
"""
ALL = ["double", "half", "twice", "whole"]
# Root may write anywhere, until it gives that right up.
AS_ANY_USER = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


def start(folder, kernel="double", prefix=()):
    (folder / "program.py").exists() or (folder / "program.py").write_text(PROGRAM)
    places = {"KIFUMILL_CACHE": str(folder / "cache"), "XDG_CACHE_HOME": str(folder / "home")}
    command = [*prefix, sys.executable, folder / "program.py", kernel]
    return subprocess.Popen(command, env=os.environ | places, stdout=subprocess.PIPE, text=True)


def compiled(process):
    """Which of the program's functions it compiled."""
    answer, *names = process.communicate()[0].split()
    assert answer == {"double": "42", "triple": "63"}[process.args[-1]]
    return sorted({*ALL, "triple"}.intersection(names))


@pytest.mark.slow
def test_one_of_many_starters_compiles_and_a_torn_cache_heals(tmp_path):
    processes = [start(tmp_path) for _ in range(3)]
    assert sorted(map(compiled, processes)) == [[], [], ALL]
    for file in (tmp_path / "cache").rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:20])
    assert compiled(start(tmp_path)) == ALL
    assert compiled(start(tmp_path)) == []


@pytest.mark.slow
def test_a_read_only_cache_is_read_and_what_it_lacks_goes_to_the_users(tmp_path):
    assert compiled(start(tmp_path)) == ALL
    subprocess.run(["chmod", "-R", "a-w", tmp_path / "cache"], check=True)
    if subprocess.run(["env", *AS_ANY_USER, "test", "!", "-w", tmp_path / "cache"]).returncode:
        pytest.skip("setpriv cannot take away root's right to write")
    assert compiled(start(tmp_path, "double", AS_ANY_USER)) == []
    assert compiled(start(tmp_path, "triple", AS_ANY_USER)) == ["triple"]  # and no routine again
    assert [file.name[:6] for file in (tmp_path / "home").rglob("*.nbc")] == ["triple"]
    assert compiled(start(tmp_path, "triple", AS_ANY_USER)) == []


def test_closures_may_not_share_a_name():
    with pytest.raises(TypeError, match="its own __qualname__"):
        routine(lambda: 1)
