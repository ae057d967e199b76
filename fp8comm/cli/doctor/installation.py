"""What is installed, and what it runs on."""

import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from fp8comm import _C, __version__, _text
from fp8comm.cli.doctor.finding import FAULT, WARNING, Finding
from fp8comm.cli.world import World
from fp8comm.runtime import NODE, PEER_MEMORY, RANKS_PER_NODE, communicator


def describe(gpus: Sequence[torch.device]) -> Iterator[Finding]:
    yield Finding("fp8comm", f"{__version__} in {Path(_C.__file__).parent}")
    yield Finding("python", f"{platform.python_version()} on {sys.platform} {platform.machine()}")
    backends = [name for name in ("gloo", "nccl") if dist.is_backend_available(name)]
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    yield Finding("torch", f"{torch.__version__} for {built_for}, with {' and '.join(backends)}")
    yield _cpu()
    yield _cuda(has_gpus=bool(gpus))
    for gpu in gpus:
        yield _gpu(gpu)
    if not gpus:
        yield Finding("GPU", "none in use" if torch.cuda.is_available() else "torch sees none")


def topology(world: World) -> Finding:
    nodes = world.topology
    source = next((name for name in (RANKS_PER_NODE, NODE) if os.environ.get(name)), "host")
    lines = [
        f"{world.settings['backend']}, ranks: {world.size}, nodes: {len(nodes.nodes)} "
        f"(by {source}); sums take {'two levels' if nodes.has_two_levels else 'one level'}",
        *(f"node {index}: {_text.ranks(ranks)}" for index, ranks in enumerate(nodes.nodes)),
    ]
    return Finding("topology", "\n".join(lines))


def peer_memory(world: World) -> Finding:
    """Whether ranks map each other's memory. Call it after a collective, which tries that."""
    memory = communicator(None).queue(world.device).peer_memory
    if world.size == 1 or len(world.topology.nodes) == world.size:
        return Finding("peer memory", "not used: no node has several ranks")
    if memory is None:
        return Finding("peer memory", f"off: on CUDA it needs {PEER_MEMORY}=1")
    if memory.obstacle:
        level = "" if os.environ.get(PEER_MEMORY) == "0" else WARNING
        return Finding("peer memory", f"not used: {memory.obstacle}", level)
    return Finding("peer memory", "in use within nodes" if memory.nbytes else "not used")


def _cpu() -> Finding:
    text = f"uses {_C.cpu.instruction_set()} of {', '.join(_C.cpu.instruction_sets())}"
    if _C.cpu.has_threads:
        return Finding("CPU build", f"{text}; threads: {torch.get_num_threads()}")
    return Finding("CPU build", f"{text}, on one thread: the compiler had no OpenMP", WARNING)


def _cuda(has_gpus: bool) -> Finding:
    if _C.cuda is None:
        if not has_gpus:
            return Finding("CUDA build", "none")
        text = "none, so GPUs take the slow reference; reinstall with nvcc on PATH, FP8COMM_CUDA=1"
        return Finding("CUDA build", text, WARNING)
    runtime, driver = _C.cuda.runtime_version(), _C.cuda.driver_version()
    text = (
        f"{', '.join(f'sm_{target}' for target in _C.cuda.architectures())}; runtime "
        f"{_dotted(runtime)}, {f'driver {_dotted(driver)}' if driver else 'no driver'}"
    )
    # The runtime is linked statically, so torch working with this driver proves nothing.
    if driver // 1000 < runtime // 1000 and (driver or has_gpus):
        cure = f"the runtime needs a driver for CUDA {runtime // 1000}; update the driver, or "
        cure += "rebuild with an older toolkit"
        return Finding("CUDA build", f"{text}: {cure}", FAULT if has_gpus else WARNING)
    return Finding("CUDA build", text)


def _gpu(device: torch.device) -> Finding:
    gpu = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    text = f"{device}, {gpu.name}, sm_{capability}, {_text.size(gpu.total_memory)}"
    if _C.cuda is None:
        return Finding("GPU", text)
    built = _C.cuda.architectures()
    # Machine code runs on later GPUs of its own major version. Only the newest target has PTX.
    if any(target // 10 == gpu.major and target <= capability for target in built):
        return Finding("GPU", text)
    cure = f"rebuild with FP8COMM_CUDA_ARCHS={capability}"
    if capability < min(built):
        return Finding("GPU", f"{text}: older than all that this build was compiled for", FAULT)
    if capability < max(built):
        return Finding("GPU", f"{text}: this build has no code for it; {cure}", FAULT)
    runtime = _C.cuda.runtime_version()
    if _C.cuda.driver_version() // 10 < runtime // 10:
        need = f"only PTX fits, which needs a driver for CUDA {_dotted(runtime)}"
        return Finding("GPU", f"{text}: {need}; update the driver, or {cure}", FAULT)
    return Finding("GPU", f"{text}, through PTX")


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
