#!/usr/bin/env bash
# Sets up, builds, and shows fp8comm at work: with a rank on each GPU, or with two ranks on the only
# GPU or on the CPU. Arguments go to train.py, for example --grads nvfp4 --error-feedback.
set -euo pipefail

FP8COMM_BUILD_FOR=run
source "$(dirname "$0")/setup.sh"

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $((gpus < 2 ? 2 : gpus)) \
    "$FP8COMM_ROOT/launch/demo.py" "$@"
