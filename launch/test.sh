#!/usr/bin/env bash
# Sets up, builds, and runs all tests: in one process, then under MPI at each world size.
#
#   --quick        only the kernels' parity, the storages, and the main collectives on two ranks
#   --slow         also the long tests, on a build for every architecture
#   --keep-going   go on after a failing stage, and list all that failed at the end
#
# Other arguments go to pytest, for example -k fsdp. FP8COMM_TORCH=2.11.0 selects a torch.
set -euo pipefail

arguments=()
is_quick=0 is_slow=0 keeps_going=0
for argument; do
    case $argument in
    --quick) is_quick=1 ;;
    --keep-going) keeps_going=1 ;;
    --slow) is_slow=1 ;&
    *) arguments+=("$argument") ;;
    esac
done

FP8COMM_EXTRAS=${FP8COMM_EXTRAS:-test} FP8COMM_BUILD_FOR=test
if ((is_quick)); then
    FP8COMM_BUILD_FOR=run
elif ((is_slow)) && [[ ${FP8COMM_SETUP:-1} != 0 ]]; then
    export FP8COMM_CUDA_ARCHS=${FP8COMM_CUDA_ARCHS:-all}
fi
source "$(dirname "$0")/setup.sh"
cd "$FP8COMM_ROOT"
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # It would cost every rank seconds, to compile the same files again.

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

NOTHING_SELECTED=5
run() {
    local title=$1 status=0
    echo "== $title, at $SECONDS s"
    if ((BASH_SUBSHELL)); then
        "${@:2}" "${arguments[@]}" & # As a job, which the subshell's trap can end.
        wait $! || status=$?
    else
        "${@:2}" "${arguments[@]}" || status=$?
    fi
    ((status == 0 || (status == NOTHING_SELECTED && ${#arguments[@]}))) && return
    echo "$title (exit status $status)" >>"$scratch/failed"
    ((keeps_going)) || exit "$status"
}

# The one-process tests run beside the others. Whichever side is free takes their next part.
parts=(tests/cuda tests/end_to_end "tests --ignore=tests/cuda --ignore=tests/end_to_end")
((!is_quick)) || parts=("tests/unit/kernels/test_parity.py tests/unit/storage")
run_remaining_parts() {
    for index in "${!parts[@]}"; do
        mkdir "$scratch/part$index" 2>/dev/null || continue
        run "one process: ${parts[index]}" python -m pytest -q ${parts[index]}
    done
}
(
    trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
    run_remaining_parts
) >"$scratch/report" 2>&1 &
beside=$!

finish() {
    run_remaining_parts
    tail -n +1 -f -s 0.1 --pid "$beside" "$scratch/report"
    local status=0
    wait "$beside" || status=$?
    if [[ -e $scratch/failed ]]; then
        printf '\n== FAILED, after %s s\n%s\n' "$SECONDS" "$(<"$scratch/failed")"
        status=1
    fi
    ((status)) || echo "== all passed, after $SECONDS s"
    exit "$status"
}

# With the usual capture, the last words of a rank that aborts would be lost.
pytest=(python -m pytest -q --with-mpi --capture=sys)
if ((is_quick)); then
    run "2 ranks" mpiexec -n 2 "${pytest[@]}" --ranks 2 \
        tests/distributed/collectives/test_{all_gather,reduce_scatter,plans}.py
    finish
fi

for ranks in 1 2 3 4 6 8; do
    folder=tests/distributed
    ((ranks <= 4)) || folder+=/collectives # The others are slow to import, and stop at 4 ranks.
    run "$ranks rank(s)" mpiexec -n "$ranks" "${pytest[@]}" --ranks "$ranks" "$folder"
done

paths=(tests/distributed/{collectives,overlap,parallel/fsdp/test_{values,handle}.py})
((!is_slow)) || paths=(tests/distributed)
run "on sockets, without peer memory" \
    env FP8COMM_PEER_MEMORY=0 mpiexec -n 3 "${pytest[@]}" --ranks 3 "${paths[@]}"

paths=(tests/distributed/{overlap,collectives/test_{plans,ordering}.py,parallel/fsdp/test_values.py})
((!is_slow)) || paths=(tests/distributed/{collectives,overlap,parallel})
run "in peer memory under the stream checker" \
    env FP8COMM_PEER_MEMORY=1 CUDA_VISIBLE_DEVICES= mpiexec -n 2 "${pytest[@]}" \
    --ranks 2 --stream-checker "${paths[@]}"

for ranks in 2 3; do
    # The checker makes tests several times slower, so the longest files wait for --slow, as does
    # running a test at both sizes.
    left_out=(tp/test_{compile,llama,hugging_face}.py)
    ((ranks == 2)) || left_out+=(tp fsdp/test_{against_stock,buffers,differences}.py)
    left_out=("${left_out[@]/#/--ignore=tests/distributed/parallel/}")
    ((ranks == 2)) || left_out+=(--not-at-ranks=2)
    ((!is_slow)) || left_out=()
    run "$ranks ranks under the stream checker" \
        env CUDA_VISIBLE_DEVICES= mpiexec -n "$ranks" "${pytest[@]}" \
        --ranks "$ranks" --stream-checker "${left_out[@]}" \
        tests/distributed/{checked,collectives,overlap,parallel,peer_memory,weight_sync}
done

((!is_slow)) || run "the frameworks' adapters under the stream checker" \
    env CUDA_VISIBLE_DEVICES= mpiexec -n 2 "${pytest[@]}" --ranks 2 \
    --stream-checker tests/distributed/integrations

run "sums, replicas and FSDP across nodes under the stream checker" \
    env CUDA_VISIBLE_DEVICES= mpiexec -n 4 "${pytest[@]}" --ranks 4 --stream-checker \
    tests/distributed/{checked,collectives/test_rounds.py} \
    tests/distributed/parallel/fsdp/test_{buffers,replicas,within_nodes}.py

finish
