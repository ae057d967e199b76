"""State that quantization keeps between calls: an amax history, and a random stream's position.

Both live on the data's device and advance by device operations alone, so that a step never waits
for the host and a replayed CUDA graph advances them too.
"""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from fp8comm._streams import StreamGuard, move
from fp8comm.formats import Format
from fp8comm.kernels import arithmetic

MIN_SCALE = torch.finfo(torch.float32).tiny
"""The encode factor is a scale's reciprocal, which overflows not far below this."""

_STATE_VERSION = 1
_MAX_HISTORY = 2**20
_MAX_MARGIN = 64
_SEEDS = -(2**63), 2**64 - 1
# 2^64 over the golden ratio, as an int64: its multiples stay far apart in both 32-bit halves.
_KEY_STRIDE = 0x9E3779B97F4A7C15 - 2**64

# A lock in each state would keep it from being pickled. This one is never held around a kernel.
_LOCK = threading.Lock()


class _DeviceState:
    """A tensor that moves to the data's device. Each use waits for the stream that used it last."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self._tensor = torch.zeros(size, dtype=dtype, device="cpu")
        self._turns = StreamGuard()

    @property
    def device(self) -> torch.device:
        return self._tensor.device

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[torch.Tensor]:
        with _LOCK:
            self._turns.acquire(self.device, [self._tensor])
            if device != self.device:
                with torch.inference_mode(False):
                    self._tensor = move(self._tensor, device)
                self._turns = StreamGuard()
                self._turns.acquire(device, [self._tensor])
            yield self._tensor

    def read(self) -> torch.Tensor:
        with self.on(self.device) as tensor:
            return tensor.to("cpu", copy=True)

    def write(self, values: torch.Tensor) -> None:
        # In place: a captured graph holds the address.
        with self.on(self.device) as tensor:
            tensor.copy_(values.detach())

    def __getstate__(self) -> dict[str, Any]:
        return {"_tensor": self.read(), "_turns": StreamGuard()}


class DelayedScaling:
    """Takes the scale of `fp8` from earlier steps, so that each step reads its input only once.

    The first step takes its scale from its own input, and an all-zero step leaves the scale as it
    was. Use one object for each recurring tensor, as its `scale=`.

    Args:
        history_len: How many steps' amax to keep, up to 2^20.
        margin: The scale fits `2**margin` times the chosen amax; up to 64.
        algorithm: "max" chooses the largest amax in the history, and "most_recent" the latest.
    """

    def __init__(self, *, history_len: int = 1024, margin: int = 0, algorithm: str = "max") -> None:
        _check_integer("history_len", history_len, 1, _MAX_HISTORY)
        _check_integer("margin", margin, 0, _MAX_MARGIN)
        if algorithm not in ("max", "most_recent"):
            raise ValueError(f"algorithm is 'max' or 'most_recent', but got {algorithm!r}")
        self._margin, self._algorithm, self._history_len = margin, algorithm, history_len
        self._started = False
        # The amax that the next scale fits, then the history from newest to oldest.
        self._amaxes = _DeviceState(1 + history_len, torch.float32)

    @property
    def amax_history(self) -> torch.Tensor:
        """A copy of the history on the CPU, newest first."""
        return self._amaxes.read()[1:]

    def state_dict(self) -> dict[str, Any]:
        """The history, as CPU tensors and plain values."""
        amaxes = self._amaxes.read()
        tensors = {"amax": amaxes[:1].clone(), "amax_history": amaxes[1:].clone()}
        return {"version": _STATE_VERSION, "started": self._started, **tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state` that an object with the same arguments saved.

        Raises:
            ValueError: If the state is of another class, version or `history_len`.
        """
        _check_state(self, state, ("started", "amax", "amax_history"))
        for name, size in (("amax", 1), ("amax_history", self._history_len)):
            value = state[name]
            if not isinstance(value, torch.Tensor) or value.shape != (size,):
                found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value)
                raise ValueError(f"{name} must be a tensor of shape ({size},), but is {found}")
        amaxes = torch.cat([state["amax"].cpu(), state["amax_history"].cpu()]).float()
        if not (amaxes.isfinite() & (amaxes >= 0)).all():
            raise ValueError("the saved amax history has negative or non-finite values")
        self._amaxes.write(amaxes)
        self._started = bool(state["started"])

    def __repr__(self) -> str:
        return (
            f"DelayedScaling(history_len={self._history_len}, margin={self._margin}, "
            f"algorithm={self._algorithm!r})"
        )

    def _is_warm(self, device: torch.device) -> bool:
        return self._started and self._amaxes.device == device

    def _next_scale(self, fmt: Format, device: torch.device) -> torch.Tensor | None:
        if not self._started:
            return None
        with self._amaxes.on(device) as amaxes:
            amax = amaxes[:1] * 2.0**self._margin
        scale, _ = arithmetic.float_scales(fmt, amax.clamp_(max=arithmetic.FLT_MAX))
        return scale.clamp_(min=MIN_SCALE)

    def _record(self, seen: torch.Tensor) -> None:
        with self._amaxes.on(seen.device) as amaxes:
            history = torch.cat([seen, amaxes[1:-1]])
            chosen = history.amax(0, keepdim=True) if self._algorithm == "max" else seen
            torch.cat([torch.where(seen > 0, chosen, amaxes[:1]), history], out=amaxes)
            self._started = True


class StochasticRounding:
    """Rounds each value up or down at random, so that it is right on average.

    The random bits depend on the seed, the global rank, the number of earlier calls and the
    element's index, and on nothing else: every backend gives the same bytes.

    Args:
        seed: An integer of up to 64 bits. Give all ranks the same one.
    """

    def __init__(self, seed: int = 0) -> None:
        _check_integer("seed", seed, *_SEEDS)
        self._seed = seed
        # The number of calls, then the first call's key for this seed and `_rank`.
        self._position = _DeviceState(2, torch.int64)
        self._rank: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """The seed and the number of calls. One rank's state can be loaded on all."""
        calls = int(self._position.read()[0])
        return {"version": _STATE_VERSION, "seed": self._seed, "calls": calls}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue with the random bits that follow `state`.

        Raises:
            ValueError: If the state is of another class or version.
        """
        _check_state(self, state, ("seed", "calls"))
        _check_integer("seed", state["seed"], *_SEEDS)
        _check_integer("calls", state["calls"], 0, 2**63 - 1)
        self._seed, self._rank = state["seed"], _global_rank()
        position = [state["calls"], _first_key(self._seed, self._rank)]
        self._position.write(torch.tensor(position, device="cpu"))

    def __repr__(self) -> str:
        return f"StochasticRounding(seed={self._seed})"

    def _is_warm(self, device: torch.device) -> bool:
        return self._position.device == device

    def _next_key(self, device: torch.device) -> torch.Tensor:
        with self._position.on(device) as position:
            calls, first_key = position.split(1)
            # The object may be older than the process group, or a copy from another rank.
            if (rank := _global_rank()) != self._rank:
                first_key.fill_(_first_key(self._seed, rank))
                self._rank = rank
            key = (calls * _KEY_STRIDE).add_(first_key)
            calls.add_(1)
        return key


def _global_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _first_key(seed: int, rank: int) -> int:
    digest = hashlib.sha256(f"{seed},{rank}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _check_integer(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, but is {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, but is {value}")


def _check_state(owner: object, state: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    name = type(owner).__name__
    if not isinstance(state, Mapping):
        raise TypeError(f"the state of a {name} is a dict, but got {type(state).__name__}")
    if state.get("version", _STATE_VERSION) != _STATE_VERSION:
        raise ValueError(
            f"this state has version {state['version']}, but this fp8comm reads version "
            f"{_STATE_VERSION}; upgrade fp8comm"
        )
    if missing := [key for key in ("version", *keys) if key not in state]:
        raise ValueError(f"this is not the state of a {name}: it lacks {', '.join(missing)}")
