import shutil

import pytest

from kifumill_core.jit.sources import source_digest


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
        "def first():\n    pass\n\n\ndef load():\n    from .bottom import X\n\n\ndef last(): ...",
        "from .bottom import X\ntext = '''\n\ndef in_a_string():'''",
        "def load():\n    from .bottom import X",
    ],
)
def test_an_edit_to_an_indirect_import_changes_the_key(tmp_path, statement):
    package = tmp_path / "generator"
    (package / "inner").mkdir(parents=True)
    (package / "top.py").write_text("from generator.inner import middle\n")
    (package / "inner/middle.py").write_text(statement)
    (package / "inner/bottom.py").write_text("X = 1\n")
    before = source_digest(package / "top.py", tmp_path, {})
    (package / "inner/unrelated.py").write_text("X = 2\n")
    assert source_digest(package / "top.py", tmp_path, {}) == before
    (package / "inner/bottom.py").write_text("X = 2\n")
    assert source_digest(package / "top.py", tmp_path, {}) != before


def test_a_wheel_has_a_clones_key_whatever_is_installed_beside_it(tmp_path):
    clone, installed = tmp_path / "clone", tmp_path / "site-packages"
    (clone / "generator").mkdir(parents=True)
    (clone / "generator/top.py").write_text("import numpy\nfrom numba import njit\nimport six\n")
    shutil.copytree(clone, installed)
    for other in ("numpy/__init__.py", "numba/__init__.py", "six.py"):
        (installed / other).parent.mkdir(exist_ok=True)
        (installed / other).write_text("X = 1\n")
    keys = {source_digest(root / "generator/top.py", root, {}) for root in (clone, installed)}
    assert len(keys) == 1
