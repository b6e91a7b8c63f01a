#!/bin/bash
# Trains on every GPU of the job. Five minutes before its time is up it checkpoints and queues itself again.
#
#   sbatch --nodes=2 --gpus-per-node=8 scripts/train.sbatch out/targets --out out/model --recipe large-batch
#
#SBATCH --job-name=ttn-train
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

is_time_up=false
trap 'is_time_up=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1 # reaches the job's steps, not this shell

master_addr=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$master_addr:$((20000 + SLURM_JOB_ID % 10000))" \
  -m ttn_fast train "$@" &

wait $! # in the background, because a trap only runs between commands
status=$?
if $is_time_up; then
  wait
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
