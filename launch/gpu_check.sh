#!/usr/bin/env bash
# Checks this checkout on a GPU, offline and in under 8 minutes. See --help, and docs/kernels.md.
#
#   launch/gpu_check.sh [--stages NAME,NAME] [FOLDER]
set -euo pipefail

exec "${PYTHON:-python3}" "$(dirname "$0")/helpers/gpu_check" "$@"
