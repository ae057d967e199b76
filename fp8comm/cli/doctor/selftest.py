"""Bit-for-bit comparisons with the PyTorch reference, which runs on the CPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from fp8comm import _C, all_gather, all_reduce, kernels, reduce_scatter
from fp8comm.cli.doctor.finding import Finding, attempt
from fp8comm.cli.world import World
from fp8comm.formats import DTYPES, FORMAT_NAMES, get_format
from fp8comm.storage import quantize

CPU = torch.device("cpu")
SHAPES = ((128, 256), (37, 301))  # Whole blocks, and ragged ones.
PIECE = (3, 200)


def backends(gpus: Sequence[torch.device]) -> Iterator[Finding]:
    @functools.cache
    def expected() -> dict[str, list[torch.Tensor]]:
        return _kernel_results("reference", CPU)

    def compare(device: torch.device) -> dict[str, bool]:
        results = _kernel_results("native", device)
        return {case: all(map(_same, parts, results[case])) for case, parts in expected().items()}

    chosen = _C.cpu.instruction_set()
    try:
        for name in _C.cpu.instruction_sets():
            _C.cpu.set_instruction_set(name)
            yield attempt(f"{name} kernels", compare, CPU)
    finally:
        _C.cpu.set_instruction_set(chosen)
    for gpu in gpus:
        finding = attempt("CUDA kernels", compare, gpu)
        yield finding._replace(text=f"{gpu}: {finding.text}")


def collectives(world: World) -> dict[str, bool]:
    """Each rank works out its own part alone, and stock torch.distributed joins the parts."""
    outgoing = [_values(PIECE, seed=world.rank * world.size + peer) for peer in range(world.size)]
    incoming = [_values(PIECE, seed=peer * world.size + world.rank) for peer in range(world.size)]
    x, outcomes = torch.cat(outgoing).to(world.device), {}
    for fmt in FORMAT_NAMES:
        with kernels.use_backend("reference"):
            shard = quantize(outgoing[0], fmt).dequantize()
            piece = _sum(world, incoming, fmt)
            flat = quantize(
                _sum(world, [part.flatten() for part in incoming], fmt), fmt
            ).dequantize()
        for name, result, expected in (
            ("all_gather", all_gather(x[: PIECE[0]], fmt).dequantize(), _joined(world, shard)),
            ("reduce_scatter", reduce_scatter(x, fmt, async_op=True).wait(), piece),
            ("all_reduce", all_reduce(x.clone(), fmt), _joined(world, flat).view_as(x)),
        ):
            outcomes[f"{name} in {fmt}"] = _same(expected, result)
    return outcomes


def _kernel_results(backend: str, device: torch.device) -> dict[str, list[torch.Tensor]]:
    results = {}
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        x = _values(shape, seed=0, dtype=dtype)
        x[1], x[2, 3], x[3, 200] = 0, torch.nan, -torch.inf
        x = x.to(device)
        for name in FORMAT_NAMES:
            case = f"{name} from {dtype} {shape}"
            segments = (kernels.Segment(*shape, rows_per_run=shape[0]),)
            peers = (kernels.Peer(), kernels.Peer(packed_offset=kernels.OWN), kernels.Peer())
            table = kernels.Table(get_format(name), dtype, dtype, segments, peers)
            with kernels.use_backend(backend):
                q, total = quantize(x, name), torch.zeros_like(x)
                packed = kernels.Packed(q.data, q.scale_inv, q.amax)
                kernels.reduce(table, packed, x, total, divisor=3.0)
                results[f"quantize {case}"] = [part for part in packed if part is not None]
                results[f"dequantize {case}"] = [q.dequantize()]
                results[f"reduce {case}"] = [total]
    return results


def _values(shape: tuple[int, int], seed: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Rows of very different magnitudes, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-8, 8, (shape[0], 1), generator=generator)
    return (torch.randn(shape, generator=generator) * 2.0**exponents).to(dtype)


def _sum(world: World, pieces: Sequence[torch.Tensor], fmt: str) -> torch.Tensor:
    """The expected sum: in float32, with each other rank's or node's term quantized once."""
    nodes = world.topology
    terms = []
    for ranks in nodes.nodes if nodes.has_two_levels else [(rank,) for rank in range(world.size)]:
        term = functools.reduce(torch.add, (pieces[rank].float() for rank in ranks))
        terms.append(term if world.rank in ranks else quantize(term, fmt).dequantize())
    return functools.reduce(torch.add, terms).to(pieces[0].dtype)


def _joined(world: World, part: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(part, device=world.device) for _ in range(world.size)]
    dist.all_gather(parts, part.to(world.device))
    return torch.cat(parts).cpu()


def _same(expected: torch.Tensor, found: torch.Tensor) -> bool:
    found = found.cpu()
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    return bool(((expected == found) | (expected.isnan() & found.isnan())).all())
