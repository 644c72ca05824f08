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

# If the node that runs this script dies, the other tasks play on, but no one is left to get USR1.
# So a task on each node requeues a job that is still running 90 s before its time limit.
requeue_if_forgotten() {
    local end left
    while kill -0 $$; do
        end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
        [[ $end =~ ^[0-9]+$ ]] && left=$((end - $(date +%s) - 90)) || left=60
        ((left <= 0)) && scontrol requeue "$SLURM_JOB_ID" && return
        sleep $((left > 600 ? 600 : left > 5 ? left : 5))
    done
}

# Each task sees one device, so its GPU ID is 0.
task() {
    if ((SLURM_LOCALID == 0)); then requeue_if_forgotten &>/dev/null & fi
    exec kifumill worker --quiet --gpu 0 "$@"
}

# A trap cannot run while srun is in the foreground, hence `&`. srun passes USR1 on to every task.
# Slurm sends TERM to the tasks itself, and we only have to outlive them.
trap 'requeue_by=$((SECONDS + 60)); kill -USR1 "$workers"' USR1
trap : TERM

# A task that fails leaves the others playing. So does a node, if --no-kill is here as well as above.
srun --label --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -c "$(declare -f requeue_if_forgotten task); task \"\$@\"" task "$@" &
workers=$!

# srun would wait beyond the time limit for a dead node that Slurm has not yet missed.
while kill -0 "$workers" 2>/dev/null && ((SECONDS <= ${requeue_by:-SECONDS})); do
    sleep 1
done
[[ -v requeue_by ]] && exec scontrol requeue "$SLURM_JOB_ID"
wait "$workers"
