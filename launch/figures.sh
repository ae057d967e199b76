#!/usr/bin/env bash
# Measures the timed figures of docs/performance.md. Run it on an idle machine.
#
#   launch/figures.sh [part ...]    by default all parts: half an hour or more on 2 cores
#
# Each part's output and JSON go to build/figures. It then rewrites that page's tables and the plot,
# docs/collectives.png. RESULTS= and DOCS= name other folders.
set -euo pipefail

FP8COMM_EXTRAS=${FP8COMM_EXTRAS:-test}
FP8COMM_BUILD_FOR=run
source "$(dirname "$0")/setup.sh"
cd "$FP8COMM_ROOT"
export OMP_NUM_THREADS=1 PYTHON=python
: "${RESULTS:=build/figures}" "${DOCS:=docs}"

kernels() { python -m fp8comm bench kernels --device cpu "$@"; }
loopback() { python -m torch.distributed.run --standalone --nproc-per-node 2 "$@"; }
sweep=(-m fp8comm bench collectives --device cpu --formats int8_cubic mxfp8 nvfp4 int4_hadamard)

part_kernels() { kernels --baselines --columnwise --seconds 2 "$@"; }
part_avx2() { FP8COMM_ISA=avx2 kernels --baselines --kernels quantize dequantize "$@"; }
part_narrow() {
    kernels --baselines --narrow 3 --shape 2048 4096 --seconds 0.2 \
        --formats fp8 fp8_block mxfp8 nvfp4 int4_hadamard int8_cubic "$@"
}
part_torchao() {
    kernels --baselines torchao --formats mxfp8 mxfp4 nvfp4 --kernels quantize dequantize "$@"
}
part_1gbit() {
    launch/nodes.sh --rate 1gbit "${sweep[@]}" --seconds 4 --plot "$DOCS/collectives.png" \
        --title "2 ranks on a link of 1 Gbit/s (gloo, one CPU core each)" "$@"
}
part_2x2() { launch/nodes.sh --rate 1gbit --ranks-per-node 2 "${sweep[@]}" --sizes 32MiB "$@"; }
part_10gbit() { launch/nodes.sh --rate 10gbit "${sweep[@]}" --seconds 1.5 "$@"; }
part_loopback() { loopback "${sweep[@]}" --seconds 1.5 "$@"; }
part_sockets() { FP8COMM_PEER_MEMORY=0 part_loopback --sizes 4KiB 32MiB --no-mpi "$@"; }
part_2x2_10gbit() {
    launch/nodes.sh --rate 10gbit --ranks-per-node 2 "${sweep[@]}" --collectives reduce_scatter \
        --sizes 32MiB --seconds 8 "$@"
}
part_2x2_sockets() { FP8COMM_PEER_MEMORY=0 part_2x2_10gbit "$@"; }
# Each rank's share of the network is 100 Mbit/s.
both_links() {
    launch/nodes.sh --ranks-per-node 2 --rate 200mbit --inner-rate "$1" -m fp8comm bench collectives \
        --device cpu --formats int8_cubic --sizes 12MiB --seconds 0 "${@:2}"
}
part_inner_fast() { both_links 400mbit "$@"; }
part_inner_equal() { both_links 100mbit --collectives reduce_scatter "$@"; }
part_inner_within() { part_inner_equal --within-nodes int8_cubic "$@"; }
part_estimate() { python -m fp8comm bench estimate "$@"; }
part_memory() { loopback -m fp8comm bench memory --device cpu --formats mxfp8 --seconds 0 "$@"; }
# Two nodes of two ranks. The models are as large as the links' rates make bearable.
auto=(-m fp8comm bench auto --device cpu)
auto_at() { launch/nodes.sh --ranks-per-node 2 --rate "$1" "${auto[@]}" --large "${@:2}"; }
part_auto_100mbit() { auto_at 100mbit --width 128 --rounds 21 "$@"; }
part_auto_1gbit() { auto_at 1gbit --width 384 --rounds 21 "$@"; }
part_auto_10gbit() { auto_at 10gbit --width 384 --rounds 41 "$@"; }
part_auto_host() {
    python -m torch.distributed.run --standalone --nproc-per-node 4 "${auto[@]}" --width 384 --rounds 41 "$@"
}
part_auto_reference() { part_auto_host --kernels reference --width 256 --rounds 15 "$@"; }
part_fsdp() { launch/nodes.sh --rate 1gbit -m fp8comm bench fsdp --device cpu "$@"; }
part_fsdp_16() { part_fsdp --tokens 16 --rounds 5 "$@"; }
part_fsdp_loopback() { loopback -m fp8comm bench fsdp --device cpu "$@"; }
part_fsdp_memory() { part_fsdp_loopback --reduce-dtype float32 --memory --rounds 1 "$@"; }
part_hsdp() {
    launch/nodes.sh --rate 1gbit --ranks-per-node 2 -m fp8comm bench fsdp --device cpu --replicas 2 "$@"
}
part_activations() { launch/nodes.sh --rate 1gbit -m fp8comm bench activations --device cpu "$@"; }
part_overlap() {
    launch/nodes.sh --rate 200mbit -m fp8comm bench overlap --device cpu --seconds 0 "$@"
}
part_weights() { python -m fp8comm bench weights --device cpu "$@"; }
# At this learning rate about 2% of the weights change in a step, as in reinforcement learning.
push_from() {
    local folder # The nodes have no route out of the machine.
    folder=$(hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include '*.safetensors')
    launch/nodes.sh --rate 1gbit --ranks-per-node "$1,1" -m fp8comm bench push --device cpu \
        --model "$folder" --lr 1.25e-5 --steps 8 "${@:2}"
}
part_push() { push_from 1 "$@"; }
part_push_sharded() { push_from 2 "$@"; }
part_plans() { python -m fp8comm bench plans "$@"; }

parts=(kernels avx2 narrow torchao 1gbit 2x2 10gbit loopback memory overlap plans)
parts+=(sockets 2x2_10gbit 2x2_sockets fsdp fsdp_16 fsdp_loopback fsdp_memory hsdp activations)
parts+=(auto_100mbit auto_1gbit auto_10gbit auto_host auto_reference)
parts+=(inner_fast inner_equal inner_within estimate weights push push_sharded)
for part in "$@"; do
    declare -F "part_$part" >/dev/null || { echo "no part '$part' among ${parts[*]}" >&2 && exit 2; }
done
(($# == 0)) || parts=("$@")

mkdir -p "$RESULTS" "$DOCS"
[[ -e $DOCS/performance.md ]] || cp docs/performance.md "$DOCS"
failed=()
for part in "${parts[@]}"; do
    echo "== $part, at $SECONDS s"
    rm -f "$RESULTS/$part.json"
    "part_$part" --json "$RESULTS/$part.json" | tee "$RESULTS/$part.txt" || failed+=("$part")
done
PYTHONPATH=launch${PYTHONPATH:+:$PYTHONPATH} python -m helpers.figure_tables "$RESULTS" "$DOCS/performance.md"
echo "== done, at $SECONDS s"
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" >&2 && exit 1; }
