import re
from pathlib import Path

import kifumill
from kifumill.machine.compiling import ALL_PARTS, compile_all_kernels
from kifumill_core.jit.cache import folder_of
from kifumill_core.run.compilers import kernels_of

ROOT = Path(kifumill.__file__).parents[1]


def test_setup_compiles_every_kernel():
    compile_all_kernels()
    made = {
        (index.parent, index.name.split("-")[0]) for part in ALL_PARTS for index in kernels_of(part)
    }
    kernels = {
        (folder_of(str(path)), name)
        for package in ("kifumill", "kifumill_core", "generator", "trainer")
        for path in (ROOT / package).rglob("*.py")
        for name in re.findall(r"^@kernel\ndef (\w+)", path.read_text("utf-8"), re.M)
        if "bench" not in path.relative_to(ROOT).parts
    }
    assert len(kernels) > 50
    assert kernels - made == set()
