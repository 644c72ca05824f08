#!/usr/bin/env bash
# Proves a GPU in under eight minutes: each back end against the CPU, its speed, and the commands.
# It runs from this checkout and needs no network. docs/gpu.md says what the node must have.
# The result goes to devices-HOST.json in the current folder, and its log to devices-HOST.log.
#
# Usage: scripts/gpu_check.sh [GPU_ID [options for `kifumill bench check`]]
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
[ -n "${VIRTUAL_ENV:-}" ] || PATH=$root/.venv/bin:$PATH
python=${PYTHON:-python3}
gpu=${1:-0}
[ $# -eq 0 ] || shift
config=$root/configs/gpu.toml
[ "$gpu" != -1 ] || config=$root/configs/cpu.toml
limit=450

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$root:$scratch${PYTHONPATH:+:$PYTHONPATH}

# The wheels of `make gpu-wheels` stand in for what this Python lacks. Nothing is installed.
for wheel in "$root"/wheels/*.whl; do
    name=$(basename "$wheel")
    if [ -f "$wheel" ] && ! "$python" -c \
        "import importlib.metadata as m; m.version('${name%%-*}')" 2>/dev/null; then
        "$python" -m zipfile --extract "$wheel" "$scratch"
    fi
done
"$python" -P -c 'from kifumill.machine.compiling import compile_all_kernels; compile_all_kernels()' || {
    echo "kifumill cannot start: run 'kifumill setup --gpu', or bring 'make gpu-wheels'" >&2
    exit 2
}
echo "the kernels were ready after $SECONDS s" >&2
"$python" -P -m kifumill bench check "$config" --gpu "$gpu" --save "devices-$(uname -n).json" \
    --limit $((limit > SECONDS ? limit - SECONDS : 1)) "$@"
