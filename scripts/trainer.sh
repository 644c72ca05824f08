#!/bin/sh
# The trainer, in runs/main unless --dir says otherwise. Arguments go to `kifumill trainer`:
#
#   scripts/trainer.sh configs/gpu.toml --gpu 0
PATH=$(dirname "$0")/../.venv/bin:$PATH
exec kifumill trainer --dir runs/main "$@"
