#!/bin/bash
#SBATCH --job-name=snapsde
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=2-00:00:00
#SBATCH --requeue
# From a checkout that every node sees, after make install:
#     sbatch --gpus-per-node=1 cluster/recipes/slurm.sh dim-scaling budget=paper
# A job that is requeued, or submitted again, goes on from its checkpoints.
set -euo pipefail
PATH="$PWD/.venv/bin:$PATH"

# Slurm's share of a node, which Ray would not see by itself. It does see which GPUs are ours.
offer=(--cpus "$SLURM_CPUS_PER_TASK" --memory "$((SLURM_MEM_PER_NODE * 3 / 4 / 1024))")
address=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '$1 !~ /^127\./ && !found++ { print $1 }')
port=$((20000 + SLURM_JOB_ID % 10000))

# Its own name keeps `cluster down` to this job's nodes. Only its owner can read the token.
export SNAPSDE_CLUSTER="slurm-$SLURM_JOB_ID"
token=$(mktemp "$PWD/.slurm-token-XXXXXX")
trap 'snapsde cluster down; rm -f "$token"' EXIT
python -c 'import secrets; print(secrets.token_hex(32))' >"$token"

snapsde cluster up --address "${address:?This node has only loopback}" --port "$port" --token-file "$token" "${offer[@]}"
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    srun --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" --exclude="$SLURMD_NODENAME" \
        snapsde cluster join "$address:$port" --token-file "$token" "${offer[@]}" --block &
fi
eval "$(snapsde cluster env)"
ray job submit -- snapsde sweep "$@"
