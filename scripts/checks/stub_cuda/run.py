"""Runs a command against stubs of CUDA 12 or 13: VENV/bin/python run.py COMMAND...

The real CuPy, NVRTC, ONNX Runtime and PyTorch run. Kernels compile and are launched, but do
nothing, and whatever comes back from the device is zeros. $STUB_CUDA_TRACE names a file for a trace
of every call, and $STUB_CUDA_MEMORY_MB makes the GPUs smaller. It needs gcc, on x86-64.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kifumill_core.system.cuda import CUDNN_LIBRARY, installed_cuda

HERE = Path(__file__).resolve().parent
FORWARD = (
    'void *to_{0}; __asm__(".text\\n.globl {0}\\n.type {0},@function\\n'
    '{0}: movq to_{0}@GOTPCREL(%rip),%r11\\njmp *(%r11)");\n'
    "__attribute__((constructor)) static void find_{0}(void) "
    '{{ to_{0} = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "{0}"); }}\n'
)
SUCCEED = 'int {0}(void) {{ stub_note("{0}"); return 0; }}\n'
SUCCEED_IN_A_CONTEXT = SUCCEED.replace("return", 'stub_need_context("{0}"); return')
NEEDS_A_CONTEXT = re.compile(r"cuda(?!PeekAtLastError|DeviceGet|DeviceCanAccess|GetDriverEntry)")
"""Of the runtime's functions that driver.c does not have."""


def installed(pattern: str) -> Path:
    """A path in NVIDIA's wheels."""
    for folder in sys.path:
        for path in Path(folder).glob(f"nvidia/{pattern}"):
            return path
    sys.exit(f"this Python has no nvidia/{pattern}: `make stub-check` makes one that does")


def defined(header: str, name: str) -> int:
    """A number that one of NVIDIA's headers defines."""
    text = installed(f"*/include/{header}").read_text()
    return int(re.findall(rf"#define\s+{name}\s+(\d+)", text)[0])


def build(folder: Path) -> None:
    """Each stub has its real library's functions: those of driver.c, and ones that only succeed."""

    def link(name: str, *arguments: str | Path) -> None:
        flags = ["-O0", "-w", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
        subprocess.run(["gcc", *flags, *arguments, "-o", name], cwd=folder, check=True)

    headers = (f"-I{installed(f'*/include/{name}').parent}" for name in ("driver_types.h", "crt"))
    major, minor = (defined("cudnn_version.h", f"CUDNN_{part}") for part in ("MAJOR", "MINOR"))
    versions = (
        f"-DSTUB_VERSION={defined('cuda_runtime_api.h', 'CUDART_VERSION')}",
        f"-DSTUB_CUDNN_VERSION={10_000 * major + 100 * minor}",
    )
    link("libcuda.so.1", *headers, *versions, HERE / "driver.c")
    link("cupy_runtime.so", *versions, HERE / "cupy_runtime.c", "libcuda.so.1")
    written = set(re.findall(r"\b(_*cu\w+)\(", (HERE / "driver.c").read_text()))
    libraries = (f"lib{name}.so.{installed_cuda()}" for name in ("cudart", "cublas", "cublasLt"))
    for library in (*libraries, CUDNN_LIBRARY):
        listing = subprocess.check_output(["nm", "-D", installed(f"*/lib/{library}")], text=True)
        source = ["#include <dlfcn.h>\nvoid stub_note(char *), stub_need_context(char *);\n"]
        for name in re.findall(r" T (\w+)@@", listing):
            succeed = SUCCEED_IN_A_CONTEXT if NEEDS_A_CONTEXT.match(name) else SUCCEED
            source.append((FORWARD if name in written else succeed).format(name))
        (folder / "stub.c").write_text("".join(source))
        (folder / "stub.map").write_text(f"{library} {{ global: *; }};")
        link(library, "stub.c", "libcuda.so.1", "-Wl,--version-script=stub.map")


@contextmanager
def stub_environment() -> Iterator[dict[str, str]]:
    """The environment variables for a process that is to use the stubs."""
    with tempfile.TemporaryDirectory(prefix="stub-cuda-") as stubs:
        build(Path(stubs))
        python_path = filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")])
        yield os.environ | {
            "STUB_CUDA_LIBRARIES": stubs,
            "LD_LIBRARY_PATH": stubs,
            "PYTHONPATH": os.pathsep.join(python_path),
        }


if __name__ == "__main__":
    with stub_environment() as variables:
        sys.exit(subprocess.run(sys.argv[1:], env=variables, check=False).returncode)
