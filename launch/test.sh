#!/usr/bin/env bash
# Sets up, builds, and runs all tests: in one process, then under MPI at each world size.
# Arguments go to pytest, for example --slow or -k fsdp. FP8COMM_TORCH=2.11.0 selects a torch.
# --quick runs only the kernels' parity, the storages, and the main collectives on two ranks.
set -euo pipefail

FP8COMM_EXTRAS=${FP8COMM_EXTRAS:-test}
source "$(dirname "$0")/setup.sh"
cd "$FP8COMM_ROOT"
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # It would cost every rank seconds, to compile the same files again.

arguments=()
is_quick=0
for argument; do
    if [[ $argument == --quick ]]; then is_quick=1; else arguments+=("$argument"); fi
done
set -- "${arguments[@]}"

NOTHING_SELECTED=5
is_filtered=$#
run() {
    local status=0
    "$@" || status=$?
    ((status == 0 || (status == NOTHING_SELECTED && is_filtered))) || exit "$status"
}

# The one-process tests leave a core idle, so they run beside the others and report last.
report=$(mktemp)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -f "$report"' EXIT
folder=tests
((is_quick)) && folder="tests/unit/kernels/test_parity.py tests/unit/storage"
python -m pytest -q -o "testpaths=$folder" "$@" >"$report" 2>&1 &
one_process=$!

finish() {
    echo "== one process"
    tail -n +1 -f --pid "$one_process" "$report"
    run wait "$one_process"
}

if ((is_quick)); then
    run mpiexec -n 2 python -m pytest -q --with-mpi --ranks 2 \
        tests/distributed/collectives/test_{all_gather,reduce_scatter,plans}.py "$@"
    finish
    exit
fi

for ranks in 1 2 3 4 6 8; do
    echo "== $ranks rank(s), at $SECONDS s"
    folder=tests/distributed
    ((ranks <= 4)) || folder+=/collectives # The others are slow to import, and stop at 4 ranks.
    run mpiexec -n "$ranks" python -m pytest -q --with-mpi --ranks "$ranks" "$folder" "$@"
done

is_slow=0
[[ " $* " != *" --slow "* ]] || is_slow=1

echo "== on sockets, without peer memory, at $SECONDS s"
paths=(tests/distributed/{collectives,overlap,parallel/fsdp/test_{values,handle}.py})
((!is_slow)) || paths=(tests/distributed)
run env FP8COMM_PEER_MEMORY=0 mpiexec -n 3 python -m pytest -q --with-mpi --ranks 3 "${paths[@]}" "$@"

echo "== in peer memory under the stream checker, at $SECONDS s"
paths=(tests/distributed/{overlap,collectives/test_{plans,ordering}.py,parallel/fsdp/test_values.py})
((!is_slow)) || paths=(tests/distributed/{collectives,overlap,parallel})
run env FP8COMM_PEER_MEMORY=1 CUDA_VISIBLE_DEVICES= mpiexec -n 2 python -m pytest -q --with-mpi \
    --ranks 2 --stream-checker "${paths[@]}" "$@"

for ranks in 2 3; do
    echo "== $ranks ranks under the stream checker, at $SECONDS s"
    # The checker makes tests several times slower, so the longest files wait for --slow.
    left_out=(tp/test_{compile,llama}.py)
    ((ranks == 2)) || left_out+=(tp/test_{hugging_face,styles}.py)
    ((ranks == 2)) || left_out+=(fsdp/test_{against_stock,buffers,differences}.py)
    ((!is_slow)) || left_out=()
    run env CUDA_VISIBLE_DEVICES= mpiexec -n "$ranks" python -m pytest -q --with-mpi \
        --ranks "$ranks" --stream-checker "${left_out[@]/#/--ignore=tests/distributed/parallel/}" \
        tests/distributed/{checked,collectives,overlap,parallel,peer_memory} "$@"
done

echo "== replicas and FSDP across nodes under the stream checker, at $SECONDS s"
run env CUDA_VISIBLE_DEVICES= mpiexec -n 4 python -m pytest -q --with-mpi --ranks 4 \
    --stream-checker tests/distributed/parallel/fsdp/test_{buffers,replicas}.py "$@"

finish
