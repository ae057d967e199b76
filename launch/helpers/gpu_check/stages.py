"""The stages of the check, the most important first."""

import importlib.util
import re
import sys
from pathlib import Path

from running import Stage

OPTIONAL_PACKAGES = (
    "accelerate",
    "hypothesis",
    "lightning",
    "ml_dtypes",
    "peft",
    "torchao",
    "transformer_engine",
    "transformers",
)
LEAST_COPY_SHARE = 0.92

DESCRIBE_GPU = """
import sys, torch
name, capabilities = "no GPU", [(9, 0)]
if sys.argv[1] == "cuda":
    torch.cuda.init()
    gpus = range(torch.cuda.device_count())
    names = [torch.cuda.get_device_name(gpu) for gpu in gpus]
    name = ", ".join(f"{names.count(model)} x {model}" for model in sorted(set(names)))
    capabilities = sorted({torch.cuda.get_device_capability(gpu) for gpu in gpus})
numbers = [f"{major}{minor}" for major, minor in capabilities]
open("architecture", "w").write(" ".join(numbers))
print(f"{name}, torch {torch.__version__}, sm_{', sm_'.join(numbers)}")
"""
BUILD = 'export FP8COMM_CUDA_ARCHS="${FP8COMM_CUDA_ARCHS:-$(cat architecture)}"'
BUILD += '; "$0" setup.py -q build_ext -i'

# Without torch's cache every tensor is an allocation of its own, whose bounds memcheck knows.
SANITIZER = (
    "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 "
    "--report-api-errors no --kernel-name kns=fp8comm --tool"
)


def plan(device: str, root: Path, logs: Path) -> list[Stage]:
    """Test stages name folders, so that they take up new tests by themselves."""
    unimportable = importers(absent_packages(), root, "tests")
    # Importing transformers can take a stage's whole time, so its tests have a stage of their own.
    hugging_face = importers(["transformers"], root, "tests/distributed")
    is_small = device == "cpu"

    def script(name: str, weight: int, command: str, ranks: int = 1) -> Stage:
        return Stage(name, weight, tuple(command.split()), ranks)

    def bench(name: str, weight: int, options: str = "") -> Stage:
        command = f"-m fp8comm bench kernels --device {device} --baselines {options}"
        command += " --shape 256 512 --seconds 0" if is_small else " --seconds 0.1"
        return Stage(name, weight, (*command.split(), "--json", str(logs / f"{name}.json")))

    def tests(name: str, weight: int, options: str, ranks: int = 1, tool: str = "") -> Stage:
        ignored = unimportable + hugging_face * (name != "hugging_face")
        command = f"-m pytest -v -p no:cacheprovider -p tests.resumable --on={device} {options}"
        arguments = (*command.split(), *(f"--ignore={path}" for path in ignored))
        wrapper = (*SANITIZER.split(), tool) if tool else ()
        return Stage(
            name, weight, arguments, ranks, wrapper, is_pytest=True, reports_at_exit=bool(tool)
        )

    def in_peer_memory(stage: Stage) -> Stage:
        return stage._replace(wrapper=("env", "FP8COMM_PEER_MEMORY=1"))

    def distributed(*paths: str) -> str:
        return " ".join(f"tests/distributed/{path}" for path in paths)

    small_model = "--width 64 --depth 1 --rounds 1" if is_small else "--rounds 3"
    few_tokens = "--tokens 512 --width 256 --rounds 1" if is_small else "--rounds 3"
    layers = "--width 64 --layers 1 --seconds 0" if is_small else "--width 2048 --seconds 0.1"
    tried = "-m fp8comm run --weights int8_cubic --grads int8_cubic --trial-steps 24"
    tried += f" launch/helpers/gpu_check/stock_job.py --device {device} --steps 24"
    apart = ("overlap", "parallel", "peer_memory", "weight_sync")
    others = " ".join(f"--ignore={distributed(name)}" for name in apart)
    fsdp = f"{distributed('parallel', 'weight_sync')} --ignore={distributed('parallel/tp')}"
    eager = distributed("collectives/test_delayed_streams.py", "collectives/test_groups.py")
    rings = distributed(
        "collectives/test_one_sender.py",
        "collectives/test_two_levels.py",
        "overlap/test_matmul.py",
        "parallel/test_group.py",
        "parallel/test_pipeline.py",
        "weight_sync/test_push.py",
        "weight_sync/test_tiles.py",
        "parallel/fsdp/test_buffers.py",
        "parallel/fsdp/test_values.py",
        "parallel/fsdp/test_shares.py",
        "parallel/fsdp/test_against_stock.py",
    )
    across_nodes = distributed("collectives/test_rounds.py", "parallel/fsdp/test_within_nodes.py")
    across_nodes += " " + distributed("parallel/fsdp/test_choosing.py")
    operands = distributed("collectives/test_columnwise.py", "overlap/test_scaled_matmul.py")
    operands += " tests/unit/overlap/test_scaled.py"
    differences = distributed("parallel/fsdp/test_differences.py")
    graphs = distributed("cuda", "collectives/test_delayed_streams.py")
    sweep = f"-m fp8comm bench collectives --device {device} --formats mxfp8 --seconds 0.3"
    sweep += f" --sizes 4KiB {'1MiB' if is_small else '32MiB'}"
    geometry = "tests/cuda/test_geometry.py tests/unit/kernels/test_lists.py"
    geometry += " tests/unit/kernels/test_changes.py tests/unit/kernels/test_differences.py"
    copy_share = "launch/helpers/gpu_check/copy_share.py", str(0 if is_small else LEAST_COPY_SHARE)
    timed = (str(logs / f"{name}.json") for name in ("bandwidth", "reduce_over_8"))
    stages = [
        Stage("gpu", 0, ("-c", DESCRIBE_GPU, device), is_prerequisite=True),
        Stage("build", 0, (), wrapper=("sh", "-c", BUILD, sys.executable), is_prerequisite=True),
        script("demo", 70, f"launch/demo.py --steps {2 if is_small else 40}", ranks=2),
        script("auto", 30, f"-m fp8comm bench auto --device {device} {small_model}", ranks=2),
        tests("choosing", 15, distributed("parallel/fsdp/test_choosing.py"), ranks=2),
        script("run", 20, f"{tried} --width {64 if is_small else 1024}", ranks=2),
        tests("trial", 15, distributed("parallel/trial"), ranks=2),
        script("fsdp_step", 45, f"-m fp8comm bench fsdp --device {device} {small_model}", ranks=2),
        tests("kernels", 50, "--telling=most tests/cuda tests/unit/kernels"),
        script(
            "activations",
            25,
            f"-m fp8comm bench activations --device {device} {few_tokens}",
            ranks=2,
        ),
        script("doctor", 25, f"-m fp8comm doctor --device {device}"),
        bench("bandwidth", 25),
        bench("reduce_over_8", 20, "--kernels reduce --ranks 8"),
        Stage("copy_share", 3, (*copy_share, *timed)),
        bench("stochastic", 20, "--kernels quantize --stochastic"),
        tests("differences", 15, differences, ranks=2),
        tests("operands", 20, operands, ranks=2),
        script("weight_sync", 15, f"-m fp8comm bench push --device {device} --steps 3", ranks=3),
        script("weight_kernels", 10, f"-m fp8comm bench weights --device {device} {layers}"),
        bench("columnwise", 15, "--kernels quantize --columnwise"),
        tests("device_id", 20, f"--device-id {eager}", ranks=2),
        tests("collectives", 40, f"tests/distributed {others}", ranks=2),
        tests("training", 30, fsdp, ranks=2),
        tests("tensor_parallel", 35, distributed("parallel/tp", "overlap"), ranks=2),
        tests("peer_memory", 25, distributed("peer_memory"), ranks=2),
        in_peer_memory(tests("all_in_peer_memory", 25, f"{rings} {graphs}", ranks=2)),
        in_peer_memory(script("peer_memory_speed", 10, sweep, ranks=2)),
        script("nccl_speed", 10, sweep, ranks=2),
        tests("across_nodes", 25, across_nodes, ranks=4),
        in_peer_memory(tests("rounds_in_peer_memory", 10, across_nodes, ranks=4)),
        tests("three_ranks", 20, rings, ranks=3),
        tests("four_ranks", 20, "tests/distributed --not-at-ranks=2", ranks=4),
        tests("eight_ranks", 20, distributed("collectives"), ranks=8),
        tests("memcheck", 20, f"{geometry} tests/unit/kernels/test_parity.py", tool="memcheck"),
        tests("racecheck", 15, geometry, tool="racecheck"),
        tests("other_kernels", 15, "--telling=rest tests/cuda tests/unit"),
    ]
    if importable := [path for path in hugging_face if path not in unimportable]:
        stages.insert(-8, tests("hugging_face", 45, " ".join(importable), ranks=2))
    return stages


def absent_packages() -> list[str]:
    return [name for name in OPTIONAL_PACKAGES if not importlib.util.find_spec(name)]


def importers(packages: list[str], root: Path, folder: str) -> list[str]:
    """The test modules in `folder` that import any of the packages, or a helper that does."""
    imports = re.compile(r"^ *(?:import|from) ([\w.]+)", re.MULTILINE)

    def needs_one(path: Path) -> bool:
        names = imports.findall(path.read_text(encoding="utf-8"))
        helpers = [
            root / f"{name.replace('.', '/')}.py" for name in names if name.startswith("tests.")
        ]
        return any(name.partition(".")[0] in packages for name in names) or any(
            needs_one(helper) for helper in helpers if helper.exists()
        )

    modules = sorted((root / folder).rglob("test_*.py"))
    return [str(path.relative_to(root)) for path in modules if needs_one(path)]
