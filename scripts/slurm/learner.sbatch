#!/bin/bash
# A learner on several nodes, as a Slurm job that requeues itself. It needs a trainer with
# learner.enabled = false on the same run. Arguments go to `kifumill learner`:
#
#   sbatch --nodes=2 scripts/slurm/learner.sbatch configs/cluster.toml --dir RUN
#
#SBATCH --job-name=kifumill-learner
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=96G
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

LEADER=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export LEADER PORT=$((20000 + SLURM_JOB_ID % 10000))

# torchrun starts a rank for each of the node's GPUs. It kills them 30 s after it gets TERM, and
# PyTorch 2.10 and 2.11 lack TORCH_ELASTIC_SHUTDOWN_TIMEOUT to change that. A second TERM ends it at
# once. So it ignores TERM, and the ranks get that from here, with all the job's time left to save.
task() {
    trap '' TERM
    torchrun --signals-to-handle=SIGHUP --nnodes="$SLURM_JOB_NUM_NODES" \
        --node-rank="$SLURM_NODEID" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
        --master-addr="$LEADER" --master-port="$PORT" \
        --no-python kifumill learner --set learner.backend=torch "$@" &
    local agent=$! told=
    trap 'told=yes' TERM
    while kill -0 "$agent" 2>/dev/null; do
        # Again and again, since a rank that is only starting does not hear it.
        [[ $told ]] && pkill -TERM --parent "$agent"
        sleep 1
    done
    wait "$agent"
}

# Slurm sends TERM to the tasks itself, and we only have to outlive them.
trap 'stopping=requeue; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'stopping=${stopping:-end}' TERM

# When one rank dies all of them end, and all start again from the last checkpoint.
failures=0
while [[ ! -v stopping ]]; do
    started=$SECONDS
    # A trap cannot run while srun is in the foreground, hence `&` and `wait`.
    srun --label --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
        bash -c "$(declare -f task); task \"\$@\"" task "$@" &
    ranks=$!
    while kill -0 "$ranks" 2>/dev/null; do wait "$ranks"; done
    failures=$((SECONDS - started < 600 ? failures + 1 : 0))
    if [[ ! -v stopping ]] && ((failures == 5)); then
        echo "the learner ended within ten minutes of its start, five times running" >&2
        exit 1
    fi
    [[ -v stopping ]] || sleep 5
done
[[ $stopping == requeue ]] && exec scontrol requeue "$SLURM_JOB_ID"
exit 0
