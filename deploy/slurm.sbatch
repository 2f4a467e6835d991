#!/usr/bin/env bash
# Start Ray on a job's nodes, and make one run there. The arguments are those of `opledger run`:
#   sbatch --nodes=4 --gpus-per-node=8 deploy/slurm.sbatch --ledger /data/ledger train.py
# Submit it from an environment that has opledger, in a folder that all nodes share.
#SBATCH --job-name=opledger
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Before the time limit, signal this script alone. Ray must outlive the run that it seals.
#SBATCH --signal=B:TERM@120
set -euo pipefail

ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?Ask for GPUs, or set RANKS_PER_NODE}}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=${RAY_PORT:-6379}

# The job's own token. It travels as a file, so it is in no command line or environment.
private=$(mktemp -d "$HOME/.opledger-job-XXXXXX")
trap 'rm -rf "$private"' EXIT
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$private/token"
unset RAY_AUTH_TOKEN RAY_ADDRESS
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$private/token

# Without that file, Ray's head asks cloud metadata addresses where it is. And with usage statistics
# off, it still posts that they are.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
# Under memory pressure Ray would kill the notaries, though it is training that is large.
export RAY_memory_monitor_refresh_ms=0
# It would also run them, and the other nodes' ranks, at a low priority.
export RAY_worker_niceness=0
# Ray needs many descriptors, and the steps inherit this limit.
ulimit -Sn hard

# One step for each node, so that losing a node ends no other's Ray. Slurm ends them with the job.
start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --overlap --cpu-bind=none \
        env -u OPLEDGER_IDENTITY ray start --block --metrics-export-port=8080 "${@:2}" >/dev/null &
}

start_ray "$head" --head --port="$port" --include-dashboard=false
head_step=$!
until ray health-check --address="$head:$port" &>/dev/null; do
    if ! kill -0 "$head_step" 2>/dev/null || ((SECONDS > 300)); then
        echo "Ray's head did not start on $head." >&2
        exit 2
    fi
    sleep 1
done
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed 1d); do
    start_ray "$node" --address="$head:$port"
done

opledger run --address "$head:$port" --join-timeout 5m \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$ranks_per_node" "$@" &
launcher=$!
trap 'signalled=1; kill -TERM "$launcher" || true' TERM

# A signal ends `wait` early, and the launcher then needs time to seal.
while true; do
    signalled=0 status=0
    wait "$launcher" || status=$?
    ((signalled)) || exit "$status"
done
