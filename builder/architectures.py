"""Chooses the GPUs to compile for. An architecture is a number: 90 is sm_90."""

import ctypes
import os
import re
import subprocess
from collections.abc import Collection, Iterable
from typing import NamedTuple

from setuptools.errors import OptionError

ALL = (80, 89, 90, 100, 120)
"""Code for one of these also runs on the later GPUs of its major version."""
OLDEST = ALL[0]

# What each name means in torch.utils.cpp_extension.
TORCH_NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # In the driver's CUdevice_attribute.


class Targets(NamedTuple):
    architectures: list[int]
    with_ptx: list[int]
    """These also get PTX, which the driver can compile for any later GPU."""
    reason: str

    def __str__(self) -> str:
        return f"{', '.join(f'sm_{number}' for number in self.architectures)} ({self.reason})"


def choose(known: Collection[int]) -> Targets:
    """The targets that the environment or the machine asks for, of those that nvcc knows."""
    usable = [number for number in known if number >= OLDEST]
    if not usable:
        raise OptionError(
            f"the CUDA kernels need sm_{OLDEST} or later, but nvcc knows only {_listed(known)}; "
            "set CUDA_HOME to a newer toolkit, or FP8COMM_CUDA=0 to skip CUDA"
        )
    if words := _words("FP8COMM_CUDA_ARCHS"):
        return _targets(_parse_own_list(words, usable), "from FP8COMM_CUDA_ARCHS")
    asked, with_ptx = _parse_torch_list(_words("TORCH_CUDA_ARCH_LIST"))
    if asked:
        reason = "from TORCH_CUDA_ARCH_LIST"
        return _targets(_nearest(asked, usable), reason, _nearest(with_ptx, usable))
    if gpus := visible_gpus():
        return _targets(_nearest(gpus, usable), "this machine's GPUs")
    reason = f"all, since no GPU from sm_{OLDEST} on is visible; FP8COMM_CUDA_ARCHS picks fewer"
    return _targets(set(ALL) & set(usable), reason)


def visible_gpus() -> list[int]:
    """The architectures of this machine's GPUs that can run the kernels. It needs no torch."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    return sorted({number for number in _ask_nvidia_smi() or _ask_driver() if number >= OLDEST})


def serves(built: Collection[int], gpu: int) -> bool:
    """Whether `built` has the GPU's own code, or the code that a build for all would give it."""
    same_major = [number for number in ALL if number // 10 == gpu // 10 and number <= gpu]
    return gpu in built or max(same_major, default=None) in built


def _targets(architectures: Iterable[int], reason: str, with_ptx: Iterable[int] = ()) -> Targets:
    ordered = sorted(set(architectures))
    return Targets(ordered, sorted({*with_ptx, ordered[-1]}), reason)


def _words(variable: str) -> list[str]:
    return re.findall(r"[^\s,;]+", os.environ.get(variable, ""))


def _listed(numbers: Iterable[int]) -> str:
    return " ".join(map(str, sorted(numbers)))


def _parse_own_list(words: list[str], usable: list[int]) -> set[int]:
    if words == ["all"]:
        return set(ALL) & set(usable)
    if any(word.isdecimal() and int(word) < OLDEST for word in words):
        raise OptionError(
            f"the CUDA kernels need sm_{OLDEST} or later, but FP8COMM_CUDA_ARCHS has "
            f"{' '.join(words)}; older GPUs can use FP8COMM_CUDA=0 and the PyTorch reference"
        )
    if not set(words) <= set(map(str, usable)):
        raise OptionError(
            f"cannot build for GPUs {' '.join(words)}: nvcc knows {_listed(usable)}; set "
            "FP8COMM_CUDA_ARCHS to some of those or to all, or FP8COMM_CUDA=0 to skip CUDA"
        )
    return set(map(int, words))


def _parse_torch_list(words: list[str]) -> tuple[set[int], set[int]]:
    """The architectures that can run the kernels, and those of them that are to get PTX."""
    # The capitalized words are those of torch's own build.
    if words in (["native"], ["Auto"]):
        return set(), set()
    if words in (["All"], ["Common"]):
        return set(ALL), set()
    asked, with_ptx = set(), set()
    for word in words:
        name = word.removesuffix("+PTX")
        for entry in TORCH_NAMES[name].split() if name in TORCH_NAMES else [word]:
            # 9.0a counts as 9.0: the toolkit decides where the kernels need such a target.
            if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
                raise OptionError(
                    f"TORCH_CUDA_ARCH_LIST has {word!r}, which is neither a version such as 8.0, "
                    "9.0a or 9.0+PTX, nor a name such as Hopper; correct it, or set "
                    "FP8COMM_CUDA_ARCHS, which comes first"
                )
            number = int(match[1] + match[2])
            if match[3]:  # Even an old GPU's PTX asks for all later ones.
                with_ptx.add(max(number, OLDEST))
            elif number >= OLDEST:
                asked.add(number)
    return asked | with_ptx, with_ptx


def _nearest(wanted: Iterable[int], usable: list[int]) -> set[int]:
    """A GPU that is newer than nvcc gets the newest code that it can run."""
    return {max(number for number in usable if number <= gpu) for gpu in wanted}


def _ask_nvidia_smi() -> list[int]:
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", reply, re.M)]


def _ask_driver() -> list[int]:
    """Some containers have no nvidia-smi, and old ones cannot name the architecture."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def attribute(name: int, index: int) -> int:
        device, value = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetAttribute(ctypes.byref(value), name, device)
        return value.value

    return [
        10 * attribute(_CAPABILITY_MAJOR, index) + attribute(_CAPABILITY_MINOR, index)
        for index in range(count.value)
    ]
