#!/bin/bash
# The trainer as a Slurm job that requeues itself. Arguments go to `kifumill trainer`:
#
#   sbatch scripts/slurm/trainer.sbatch configs/cluster.toml --dir RUN --keys KEYS
#
#SBATCH --job-name=kifumill-trainer
#SBATCH --ntasks=1
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=40G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

# A trap cannot run while a command is in the foreground, hence `&` and `wait`.
trap 'time_is_up=1; kill -USR1 "$trainer"' USR1
trap 'kill -TERM "$trainer"' TERM

# Any free port will do: workers read the address from the run folder.
kifumill trainer --quiet --gpu 0 --bind 'tcp://0.0.0.0:*' "$@" &
trainer=$!

wait "$trainer"
status=$?
while kill -0 "$trainer" 2>/dev/null; do # a signal cut the wait short
    wait "$trainer"
    status=$?
done
[[ -v time_is_up ]] && exec scontrol requeue "$SLURM_JOB_ID"
exit "$status"
