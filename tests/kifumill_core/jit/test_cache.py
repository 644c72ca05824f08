import os
import subprocess
import sys

import pytest

from kifumill_core.jit.cache import source_digest

PROGRAM = """
import logging
from kifumill_core.jit import kernel

@kernel
def double(x):
    return 2 * x

logging.basicConfig(level="INFO")
print(double(21))
"""


def start(folder, cache):
    (folder / "program.py").exists() or (folder / "program.py").write_text(PROGRAM)
    return subprocess.Popen(
        [sys.executable, folder / "program.py"],
        env=os.environ | {"KIFUMILL_CACHE": str(cache), "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def compiled(process):
    output, errors = process.communicate()
    assert output == "42\n", errors
    return "compiling" in errors


@pytest.mark.parametrize(
    "statement",
    [
        "from generator.inner.bottom import X",
        "from generator.inner import (  # (a comment)\n    bottom as b,\n)",
        "import os, generator.inner.bottom",
        "from . import bottom",
        "from .bottom import *",
        "from ..inner.bottom import X",
        "try:\n    pass\nexcept ImportError:\n    from .bottom import X",
        "def load():\n    from .bottom import X",
    ],
)
def test_an_edit_to_an_indirect_import_changes_the_key(tmp_path, statement):
    package = tmp_path / "generator"
    (package / "inner").mkdir(parents=True)
    (package / "top.py").write_text("from generator.inner import middle\n")
    (package / "inner/middle.py").write_text(statement)
    (package / "inner/bottom.py").write_text("X = 1\n")
    before = source_digest(package / "top.py", tmp_path)
    (package / "inner/unrelated.py").write_text("X = 2\n")
    assert source_digest(package / "top.py", tmp_path) == before
    (package / "inner/bottom.py").write_text("X = 2\n")
    assert source_digest(package / "top.py", tmp_path) != before


def test_one_of_many_starters_compiles_and_a_torn_cache_heals(tmp_path):
    processes = [start(tmp_path, tmp_path / "cache") for _ in range(3)]
    assert sum(map(compiled, processes)) == 1
    for file in (tmp_path / "cache").rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:20])
    assert compiled(start(tmp_path, tmp_path / "cache"))
    assert not compiled(start(tmp_path, tmp_path / "cache"))


def test_an_unwritable_cache_falls_back_to_a_temporary_one(tmp_path):
    (tmp_path / "file").touch()
    assert compiled(start(tmp_path, tmp_path / "file" / "cache"))
    assert list(tmp_path.glob("kifumill-*/kernels/program-*/*.nbc"))
