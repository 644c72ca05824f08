#!/bin/bash
# One worker for each GPU, as a Slurm job that requeues itself. Arguments go to `kifumill worker`:
#
#   sbatch --nodes=32 scripts/slurm/workers.sbatch configs/cluster.toml --connect RUN --keys KEYS
#
#SBATCH --job-name=kifumill-workers
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=3G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

# A trap cannot run while srun is in the foreground, hence `&` and `wait`. srun passes USR1 on to
# every task. Slurm sends TERM to the tasks itself, and we only have to outlive them.
trap 'time_is_up=1; kill -USR1 "$workers"' USR1
trap : TERM

# Each task sees one device, so its GPU ID is 0. One that fails leaves the others playing.
srun --label --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    kifumill worker --quiet --gpu 0 "$@" &
workers=$!

wait "$workers"
status=$?
while kill -0 "$workers" 2>/dev/null; do # a signal cut the wait short
    wait "$workers"
    status=$?
done
[[ -v time_is_up ]] && exec scontrol requeue "$SLURM_JOB_ID"
exit "$status"
