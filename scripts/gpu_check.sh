#!/usr/bin/env bash
# Checks every back end on a GPU against the CPU, then runs the device benchmarks.
# Run `kifumill setup --gpu` first. Results go to devices-HOST.json in the current folder.
#
# Usage: scripts/gpu_check.sh [GPU_ID [options for `kifumill bench devices`]]
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
[ -n "${VIRTUAL_ENV:-}" ] || PATH=$root/.venv/bin:$PATH
gpu=${1:-0}
[ $# -eq 0 ] || shift
config=$root/configs/gpu.toml
[ "$gpu" != -1 ] || config=$root/configs/cpu.toml
failed=()

step() {
    printf '\n== %s\n' "$1"
    "${@:2}" || { failed+=("$1"); return 1; }
}

play() {
    kifumill generate "$config" --dir "$scratch/run" --gpu "$gpu" --games 16 \
        --set search.simulations=8 --set selfplay.max_plies=60 && kifumill verify "$scratch/run"
}

gradients() {
    if python -c 'import pytest' 2>/dev/null; then
        (cd "$root" && KIFUMILL_TEST_GPU=$gpu python -m pytest -q tests/kifumill_core/network)
    else
        echo "not checked: this needs pytest (pip install '.[dev]')"
    fi
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step "parity with the CPU" kifumill doctor --gpu "$gpu"
[ "$gpu" = -1 ] || step "Chainer's gradients on CuPy" gradients
step "self-play" play
step "speed" kifumill bench devices "$config" --gpus "$gpu" --save "devices-$(uname -n).json" "$@"

if [ ${#failed[@]} -gt 0 ]; then
    printf '\nfailed: %s' "${failed[@]}" >&2
    echo >&2
    exit 1
fi
printf '\nAll that ran has passed. Any back end marked "missing" above was not checked.\n'
