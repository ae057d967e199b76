#!/usr/bin/env bash
# Sets up, builds, and runs all tests: under MPI at each world size, and in one process.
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
export PYTHONPATH=$FP8COMM_ROOT/tests/startup${PYTHONPATH:+:$PYTHONPATH}

titles=() commands=()
stage() {
    titles+=("$1")
    commands+=("$(printf '%q ' "${@:2}" "${arguments[@]}")")
}

# With the usual capture, the last words of a rank that aborts would be lost.
pytest=(python -m pytest -q --with-mpi --capture=sys)

plan_quick() {
    stage "2 ranks" mpiexec -n 2 "${pytest[@]}" --ranks 2 \
        tests/distributed/collectives/test_{all_gather,reduce_scatter,plans}.py
    stage "one process" python -m pytest -q tests/unit/kernels/test_parity.py tests/unit/storage
}

plan_distributed() {
    for ranks in 1 2 3 4 6 8; do
        folder=tests/distributed
        ((ranks <= 4)) || folder+=/collectives # The others stop at 4 ranks.
        stage "$ranks rank(s)" mpiexec -n "$ranks" "${pytest[@]}" --ranks "$ranks" "$folder"
    done

    paths=(tests/distributed/{collectives,overlap,parallel/fsdp/test_{values,handle}.py})
    ((!is_slow)) || paths=(tests/distributed)
    # NCCL's schedule has run without peer memory above.
    stage "on sockets, without peer memory" \
        env FP8COMM_PEER_MEMORY=0 mpiexec -n 3 "${pytest[@]}" --ranks 3 --one-schedule "${paths[@]}"
}

plan_stream_checker() {
    paths=(tests/distributed/{overlap,collectives/test_{plans,ordering}.py,parallel/fsdp/test_values.py})
    ((!is_slow)) || paths=(tests/distributed/{collectives,overlap,parallel})
    stage "in peer memory under the stream checker" \
        env FP8COMM_PEER_MEMORY=1 CUDA_VISIBLE_DEVICES= mpiexec -n 2 "${pytest[@]}" \
        --ranks 2 --stream-checker "${paths[@]}"

    for ranks in 2 3; do
        # The checker makes tests several times slower, so the longest files wait for --slow, as
        # does running a test at both sizes.
        left_out=(tp/test_{compile,llama,hugging_face}.py)
        ((ranks == 2)) || left_out+=(tp fsdp/test_{against_stock,buffers,differences}.py)
        left_out=("${left_out[@]/#/--ignore=tests/distributed/parallel/}")
        ((ranks == 2)) || left_out+=(--not-at-ranks=2)
        ((!is_slow)) || left_out=()
        stage "$ranks ranks under the stream checker" \
            env CUDA_VISIBLE_DEVICES= mpiexec -n "$ranks" "${pytest[@]}" \
            --ranks "$ranks" --stream-checker "${left_out[@]}" \
            tests/distributed/{checked,collectives,overlap,parallel,peer_memory,weight_sync}
    done

    ((!is_slow)) || stage "the frameworks' adapters under the stream checker" \
        env CUDA_VISIBLE_DEVICES= mpiexec -n 2 "${pytest[@]}" --ranks 2 \
        --stream-checker tests/distributed/integrations

    stage "sums, replicas and FSDP across nodes under the stream checker" \
        env CUDA_VISIBLE_DEVICES= mpiexec -n 4 "${pytest[@]}" --ranks 4 --stream-checker \
        tests/distributed/{checked,collectives/test_rounds.py} \
        tests/distributed/parallel/fsdp/test_{buffers,replicas,within_nodes}.py
}

plan_one_process() {
    folders=(tests/end_to_end tests/cuda)
    ((!is_slow)) || folders+=(tests/frameworks) # All its tests are slow.
    stage "one process: the rest of tests" python -m pytest -q tests "${folders[@]/#/--ignore=}"
    for folder in "${folders[@]}"; do
        stage "one process: $folder" python -m pytest -q "$folder"
    done
}

if ((is_quick)); then
    plan_quick
else
    plan_distributed
    plan_stream_checker
    plan_one_process
fi

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

NOTHING_SELECTED=5
# Runs each of these stages that the other lane has not taken.
run_lane() {
    local index status
    for index; do
        ((keeps_going)) || [[ ! -e $scratch/failed ]] || return 0
        mkdir "$scratch/stage$index" 2>/dev/null || continue
        echo "== ${titles[index]}, at $SECONDS s"
        status=0
        if ((BASH_SUBSHELL)); then
            eval "exec ${commands[index]}" & # As a job, which the subshell's trap can end.
            wait $! || status=$?
        else
            eval "${commands[index]}" || status=$?
        fi
        ((status == 0 || (status == NOTHING_SELECTED && ${#arguments[@]}))) && continue
        echo "${titles[index]} (exit status $status)" >>"$scratch/failed"
        ((keeps_going)) || exit "$status"
    done
}

# Ranks often wait for each other, so two lanes keep the cores busy. They start at opposite ends.
(
    trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
    run_lane $(seq $((${#titles[@]} - 1)) -1 1)
) >"$scratch/report" 2>&1 &
beside=$!
run_lane "${!titles[@]}"

tail -n +1 -f -s 0.1 --pid "$beside" "$scratch/report"
status=0
wait "$beside" || status=$?
if [[ -e $scratch/failed ]]; then
    printf '\n== FAILED, after %s s\n%s\n' "$SECONDS" "$(<"$scratch/failed")"
    status=1
fi
((status)) || echo "== all passed, after $SECONDS s"
exit "$status"
