#!/usr/bin/env bash
# Builds a manylinux wheel with the CUDA kernels for every architecture. It needs nvcc, but no GPU.
#
#   launch/wheel.sh [FOLDER]    by default dist; PYTHON=python3.12 selects the interpreter
#
# The wheel's tag names the oldest glibc that it runs on, at most that of this machine.
set -euo pipefail

if (($# > 1)) || [[ ${1:-} == -* ]]; then
    echo "usage: launch/wheel.sh [FOLDER]" >&2
    exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$root/dist}
mkdir -p "$folder"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

echo "Installing build, auditwheel and patchelf"
"${PYTHON:-python3}" -m venv "$scratch/tools"
export PATH=$scratch/tools/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
python -m pip install -q build auditwheel patchelf

# By way of a source archive, so that no leftover of an earlier build gets in.
export FP8COMM_CUDA=1 FP8COMM_CUDA_ARCHS=all
export FP8COMM_BUILD_CACHE=${FP8COMM_BUILD_CACHE:-$root/build/objects}
python -m build --config-setting=--global-option=-q --outdir "$scratch/plain" "$root"

# With a copy of OpenMP, the kernels would have threads of their own, and ignore
# torch.set_num_threads. Without one they use the libgomp that torch has loaded.
auditwheel repair --exclude libgomp.so.1 --wheel-dir "$scratch/repaired" "$scratch"/plain/*.whl
cp "$scratch"/repaired/*.whl "$folder"
echo "Built $folder/$(basename "$scratch"/repaired/*.whl)"
