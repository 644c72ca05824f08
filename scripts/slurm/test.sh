#!/bin/bash
# `make test-slurm`: start a real one-node Slurm with fake GPUs, submit the two jobs, requeue both
# in both ways, and check the games. Needs root, and Debian's slurm-wlm, munge and iproute2.
#
# It all happens in private namespaces: the only network is loopback, and every daemon dies with
# this script.
set -euo pipefail

fail() {
    echo "test-slurm: $*" >&2
    exit 1
}

if [[ $$ != 1 ]]; then
    [[ $EUID == 0 ]] || fail "Slurm's daemons need root: run this with sudo"
    for program in slurmctld slurmd munged ip kifumill; do
        command -v $program >/dev/null ||
            fail "$program is missing: apt-get install slurm-wlm munge iproute2, and make setup"
    done
    exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0"
fi

here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d -t kifumill-slurm.XXXXXX)
cd "$work"
trap 'tail -n 20 ./*.out slurmctld.log slurmd.log >&2; echo "kept $work" >&2' EXIT
trap 'exit 1' INT TERM

start_cluster() {
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # getaddrinfo takes 127.0.0.1 alone for no network
    hostname localhost
    chmod 755 .
    mkdir state spool
    for gpu in 0 1 2; do mknod gpu$gpu c 1 3; done
    echo "Name=gpu File=$work/gpu[0-2]" >gres.conf
    sed "s|@WORK@|$work|g" "$here/test-slurm.conf" >slurm.conf
    export SLURM_CONF=$work/slurm.conf
    (umask 077 && head -c 1024 /dev/urandom >munge.key)
    munged --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
        --pid-file="$work/munge.pid" --seed-file="$work/munge.seed" --log-file="$work/munge.log"
    slurmctld
    slurmd
}

await() { # WHAT COMMAND...
    echo "waiting for $1"
    local deadline=$((SECONDS + 400))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "timed out waiting for $1"
        sleep 1
    done
}

node_is_idle() { [[ $(sinfo -h -o %T 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(squeue -h) ]]; }
job_has() { [[ $(scontrol show job "$1") == *"$2"* ]]; }
games() { kifumill status run --json | python -c 'import json; print(json.load(open(0))["games"])'; }
games_reach() { (($(games) >= $1)); }
workers_playing() { # STARTS: how many starts of a worker have got as far as play
    local count='/spools to/ { new = 1 } /playing with/ { n += new; new = 0 } END { print n + 0 }'
    (($(cat run/spools/*/worker.log 2>/dev/null | awk "$count") >= $1))
}

await_play() { # WORKER_STARTS
    await "both workers to play" workers_playing "$1"
    await "new games" games_reach $(($(games) + 10))
}

await_requeue() { # JOB RESTARTS
    await "job $1 to be requeued" job_has "$1" "Restarts=$2"
    await "job $1 to leave its node" job_has "$1" JobState=PENDING
    scontrol update JobId="$1" TimeLimit=60
}

start_cluster
await "the node" node_is_idle
kifumill keys keys
small=("$here/../../configs/cluster.toml" --gpu -1 --keys keys)
while read -r setting; do small+=(--set "$setting"); done < <(grep -v "^#" "$here/../tiny.toml")
workers=$(sbatch --parsable --ntasks-per-node=2 "$here/workers.sbatch" "${small[@]}" --connect run)
trainer=$(sbatch --parsable "$here/trainer.sbatch" "${small[@]}" --dir run)
await_play 2

echo "== the time limit comes near: both jobs drain and requeue themselves"
for job in "$workers" "$trainer"; do
    used=$((($(date +%s) - $(date -d "$(squeue -h -j "$job" -o %S)" +%s)) / 60))
    scontrol update JobId="$job" TimeLimit=$((used + 3))
done
for job in "$workers" "$trainer"; do await_requeue "$job" 1; done
await_play 4

echo "== pre-emption: scontrol requeue sends TERM alone"
scontrol requeue "$workers,$trainer"
for job in "$workers" "$trainer"; do await_requeue "$job" 2; done
await_play 6

echo "== scancel ends them for good"
scancel "$workers" "$trainer"
await "the jobs to end" queue_is_empty

kifumill verify run
python "$here/check_games.py" run --worker-starts 6
trap - EXIT
rm -rf "$work"
echo "test-slurm: passed"
