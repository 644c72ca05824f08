#!/bin/bash
# `make test-slurm`: start a real two-node Slurm with fake GPUs, submit the two jobs, requeue both
# in both ways, lose each node in turn, and check the games. Needs root, and Debian's slurm-wlm,
# munge, iproute2 and bindfs.
#
# It all happens in private namespaces: the only network is loopback, and every daemon dies with
# this script. Each node has its own host name and processes, so one kill is a power cut.
set -euo pipefail

fail() {
    echo "test-slurm: $*" >&2
    exit 1
}

if [[ $$ != 1 ]]; then
    [[ $EUID == 0 ]] || fail "Slurm's daemons need root: run this with sudo"
    for program in slurmctld slurmd munged ip bindfs kifumill; do
        command -v $program >/dev/null ||
            fail "$program is missing: apt-get install slurm-wlm munge iproute2 bindfs, and make setup"
    done
    exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0"
fi

here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d -t kifumill-slurm.XXXXXX)
cd "$work"
trap 'tail -n 20 ./*.out slurmctld.log slurmd-*.log >&2; echo "kept $work" >&2' EXIT
trap 'exit 1' INT TERM

start_cluster() {
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # getaddrinfo takes 127.0.0.1 alone for no network
    hostname localhost
    chmod 755 .
    mkdir state
    printf '127.0.0.1 localhost\n127.0.0.11 node1\n127.0.0.12 node2\n' >hosts
    mount --bind hosts /etc/hosts
    for gpu in 0 1 2; do mknod gpu$gpu c 1 3; done
    echo "Name=gpu File=$work/gpu[0-2]" >gres.conf
    sed "s|@WORK@|$work|g" "$here/test-slurm.conf" >slurm.conf
    export SLURM_CONF=$work/slurm.conf
    (umask 077 && head -c 1024 /dev/urandom >munge.key)
    munged --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
        --pid-file="$work/munge.pid" --seed-file="$work/munge.seed" --log-file="$work/munge.log"
    slurmctld
    start_node node1
    start_node node2
}

declare -A machines

start_node() { # NAME
    mkdir -p "spool-$1"
    unshare --uts --pid --fork --kill-child --mount-proc \
        bash -c "hostname $1; slurmd -N $1; while :; do sleep 3600; done" >>"$1.out" 2>&1 &
    machines[$1]=$!
    disown
}

lose_node() { # NAME
    kill -KILL "${machines[$1]}"
    await "Slurm to miss $1" node_is "$1" down
}

revive_node() { # NAME
    start_node "$1"
    await "$1 to return" node_is "$1" 'idle|mixed|allocated'
}

await() { # WHAT COMMAND...
    echo "waiting for $1"
    local deadline=$((SECONDS + 400))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "timed out waiting for $1"
        sleep 1
    done
}

node_is() { [[ $(sinfo -h -n "$1" -o %T 2>/dev/null) =~ ^($2)\*?$ ]]; }
has_left_queue() { [[ -z $(squeue -h -j "$1") ]]; }
job_has() { [[ $(scontrol show job "$1") == *"$2"* ]]; }
games_from_reach() { (($(python "$here/check_games.py" run --count-from "$1") >= $2)); }
workers_playing() { # STARTS: how many starts of a worker have got as far as play
    local count='/spools to/ { new = 1 } /playing with/ { n += new; new = 0 } END { print n + 0 }'
    (($(cat run/spools/*/worker.log 2>/dev/null | awk "$count") >= $1))
}

await_play() { # WORKER_STARTS
    await "both workers to play" workers_playing "$1"
    await_games_from node1
    await_games_from node2
}

await_games_from() { # NODE
    local before
    before=$(python "$here/check_games.py" run --count-from "$1")
    await "new games from $1" games_from_reach "$1" $((before + 10))
}

near_time_limit() { # JOB
    local used=$((($(date +%s) - $(date -d "$(squeue -h -j "$1" -o %S)" +%s)) / 60))
    scontrol update JobId="$1" TimeLimit=$((used + 3))
}

await_requeue() { # JOB RESTARTS
    await "job $1 to be requeued" job_has "$1" "Restarts=$2"
    await "job $1 to leave its node" job_has "$1" JobState=PENDING
}

start_cluster
for node in node1 node2; do await "$node" node_is "$node" idle; done
kifumill keys keys
small=("$here/../../configs/cluster.toml" --gpu -1 --keys keys)
settings=$(grep -v "^#" "$here/../checks/tiny.toml")
while read -r setting; do small+=(--set "$setting"); done <<<"$settings"
workers=$(sbatch --parsable --nodes=2 --ntasks-per-node=1 "$here/workers.sbatch" "${small[@]}" --connect run)
trainer=$(sbatch --parsable --nodelist=node1 "$here/trainer.sbatch" "${small[@]}" --dir run)
await_play 2

echo "== the time limit comes near: both jobs drain and requeue themselves"
for job in "$workers" "$trainer"; do near_time_limit "$job"; done
for job in "$workers" "$trainer"; do
    await_requeue "$job" 1
    scontrol update JobId="$job" TimeLimit=60
done
await_play 4

echo "== pre-emption: scontrol requeue sends TERM alone"
scontrol requeue "$workers,$trainer"
for job in "$workers" "$trainer"; do await_requeue "$job" 2; done
await_play 6

echo "== node2 is lost: the worker on node1 plays on, and the job still requeues at its time limit"
lose_node node2
await_games_from node1
job_has "$workers" "JobState=RUNNING" && job_has "$workers" Restarts=2 || fail "the job was ended"
# Without an accounting database, the limit of a job that has shrunk cannot be changed.
scancel --batch --signal=USR1 "$workers"
await_requeue "$workers" 3
scontrol update JobId="$workers" TimeLimit=5
revive_node node2
await_play 8

echo "== node1 is lost, with the trainer and the workers' batch script"
lose_node node1
await_requeue "$trainer" 3
scontrol update JobId="$trainer" ReqNodeList=node2
await "the trainer on node2" job_has "$trainer" JobState=RUNNING
await_games_from node2
job_has "$workers" Restarts=3 || fail "the worker on node2 did not play on"
await_requeue "$workers" 4 # by that task, just before the time limit
scontrol update JobId="$workers" TimeLimit=60
revive_node node1
await_play 10

echo "== a mount whose locks are its own, as under localflock: a worker on it is refused"
mkdir view
bindfs run view
if timeout 120 kifumill worker "${small[@]}" --connect view 2>view.out; then
    fail "the worker was let in"
fi
grep "do not hold across nodes" view.out || fail "the worker failed for another reason"
umount view

echo "== scancel ends them for good"
for job in "$workers" "$trainer"; do # in this order, so that the last games are delivered
    scancel "$job"
    await "job $job to end" has_left_queue "$job"
done

kifumill verify run
python "$here/check_games.py" run --worker-starts 10 --killed 2
trap - EXIT
rm -rf "$work"
echo "test-slurm: passed"
