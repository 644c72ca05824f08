#!/bin/sh
# One worker on one GPU (-1 is the CPU). Further arguments go to `kifumill worker`:
#
#   scripts/worker.sh 0 configs/gpu.toml --connect runs/main
#
# Without --connect it looks for the trainer that scripts/trainer.sh starts.
case ${1-} in
-1 | [0-9] | [0-9][0-9]) ;;
*)
    echo "usage: $0 GPU_ID [CONFIG] [OPTIONS]   (GPU_ID -1 is the CPU)" >&2
    exit 2
    ;;
esac
PATH=$(dirname "$0")/../.venv/bin:$PATH
exec kifumill worker --connect runs/main --gpu "$@"
