#!/bin/bash
# `kifumill relabel` as a Slurm array job, with one GPU for each task. Arguments go to the command:
#
#   sbatch --array=0-63 scripts/slurm/relabel.sbatch data/ --out relabelled --model big.onnx
#
# A task that nears its time limit requeues itself. After any other failure, submit the whole array
# again: the work that is done is skipped.
#
#SBATCH --job-name=kifumill-relabel
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%A_%a.out

if ((SLURM_ARRAY_TASK_MIN != 0 || SLURM_ARRAY_TASK_MAX + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "relabel.sbatch: the array must be whole and count from 0, as in --array=0-63" >&2
    exit 2
fi

# A trap cannot run while a command is in the foreground, hence `&`. The task sees one GPU, ID 0.
kifumill relabel --gpu 0 --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@" &
relabel=$!
trap 'kill "$relabel"; wait "$relabel"; exec scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' USR1
wait "$relabel"
