#!/usr/bin/env bash
# Everything that a GPU can tell about this checkout, offline and in under 8 minutes. It builds a
# copy with the packages already installed, goes on past a stage that fails, and ends with a table.
#
#   launch/gpu_check.sh [FOLDER]   keeps the logs in FOLDER, by default build/gpu_check
#   PYTHON=python3.12              the interpreter that has torch, pybind11 and pytest
#   FP8COMM_CHECK_SECONDS=460      the time for all stages together
#   FP8COMM_CHECK_DEVICE=cpu       rehearses the same commands without a GPU
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
budget=${FP8COMM_CHECK_SECONDS:-460}
device=${FP8COMM_CHECK_DEVICE:-cuda}
if (($# > 1)) || [[ ${1:-} == -* || ! $budget =~ ^[1-9][0-9]*$ || ! $device =~ ^(cuda|cpu)$ ]]; then
    sed -n '2,/^set /s/^# \?//p' "$0" >&2
    exit 2
fi
[[ $python == */* ]] && python=$(realpath --no-symlinks "$python")
logs=${1:-$root/build/gpu_check}
mkdir -p "$logs" && logs=$(realpath "$logs") && copy=$(mktemp -d) || exit 2
trap 'rm -rf "$copy"' EXIT
tar -C "$root" --exclude='*.so' -c setup.py pyproject.toml README.md csrc fp8comm tests launch |
    tar -C "$copy" -x && cd "$copy" || exit 2

export PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin
export PYTHONPATH=$copy${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
export FP8COMM_CUDA=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 GLOO_SOCKET_IFNAME=lo

rows=()
failures=0

# stage NAME PERCENT COMMAND...: the stage ends when that much of the budget is spent, so time that
# one stage leaves goes to the next.
stage() {
    local name=$1 start=$SECONDS limit=$((budget * $2 / 100 - SECONDS)) log=$logs/$1.log result
    shift 2
    echo "== $name"
    timeout --kill-after=5 $((limit > 1 ? limit : 1)) "$@" >"$log" 2>&1 </dev/null &
    trap 'kill $!; exit 130' INT TERM # timeout puts the command beyond the terminal's signals.
    wait $!
    case $? in
    0) result=passed ;;
    124 | 137) result="OUT OF TIME" ;;
    *) result=FAILED ;;
    esac
    if [[ $result != passed ]]; then
        failures=$((failures + 1))
        tail -n 25 "$log"
    fi
    rows+=("$name" "$result" $((SECONDS - start)) "$(tr '\r' '\n' <"$log" | grep . | tail -n 1 | cut -c 1-100)")
}

stage gpu 5 "$python" -c '
import importlib.util, sys, torch
optional = "hypothesis", "ml_dtypes", "torchao", "transformers"
print("lacks", *(name for name in optional if not importlib.util.find_spec(name)))
name, capability = "no GPU", (9, 0)
if sys.argv[1] == "cuda":
    name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
print(f"{name}, torch {torch.__version__}, sm_{capability[0]}{capability[1]}")' "$device"
archs=$(sed -n 's/.*, sm_\([0-9]*\)$/\1/p' "$logs/gpu.log")

# Only tests that take the device run, and not those whose module needs a package that is absent.
pytest=(-m pytest -v -p no:cacheprovider -k "$device] or $device-")
for package in $(sed -n 's/^lacks//p' "$logs/gpu.log"); do
    for module in $(grep -rlE --include='test_*.py' "^(import|from) $package\b" tests); do
        pytest+=("--ignore=$module")
    done
done
small=()
[[ $device == cpu ]] && small=(--shape 256 512 --seconds 0)

stage build 22 env FP8COMM_CUDA_ARCHS="${FP8COMM_CUDA_ARCHS:-$archs}" \
    "$python" setup.py build_ext --inplace
stage doctor 26 "$python" -m fp8comm doctor --device "$device"
stage kernels 41 "$python" "${pytest[@]}" tests/unit/kernels tests/unit/storage tests/cuda
stage bandwidth 50 "$python" -m fp8comm bench kernels --device "$device" --baselines \
    --json "$logs/bandwidth.json" "${small[@]}"

# Without torch's cache every tensor is an allocation of its own, whose bounds memcheck knows.
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1
    --report-api-errors no --kernel-name kns=fp8comm)
stage memcheck 60 "${sanitizer[@]}" --tool memcheck \
    "$python" "${pytest[@]}" tests/cuda/test_geometry.py tests/unit/kernels/test_parity.py
stage racecheck 67 "${sanitizer[@]}" --tool racecheck \
    "$python" "${pytest[@]}" tests/cuda/test_geometry.py

# With one GPU, tests/distributed/conftest.py makes each rank look like another host to NCCL.
ranks=("$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node)
stage collectives 80 "${ranks[@]}" 2 "${pytest[@]}" tests/distributed/{collectives,cuda}
stage training 89 "${ranks[@]}" 2 "${pytest[@]}" tests/distributed/{overlap,parallel}
stage three_ranks 100 "${ranks[@]}" 3 "${pytest[@]}" \
    tests/distributed/{collectives/test_two_levels,overlap/test_matmul,parallel/fsdp/test_{values,against_stock}}.py

echo
cat "$logs/bandwidth.log"
printf '\nLogs are in %s\n\n' "$logs"
printf '%-12s %-12s %7s  %s\n' stage result seconds "last line" "${rows[@]}" | tee "$logs/table.txt"
((failures == 0))
