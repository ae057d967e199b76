"""Interprets a launch of sm_90 machine code on the host's memory, a warp at a time."""

import ctypes
import itertools
from typing import NamedTuple

import numpy as np

from tests.cuda.sass.arithmetic import OPERATIONS
from tests.cuda.sass.registers import LANES, WORD, Registers, following

_ARGUMENTS_AT = 0x210  # In the constant bank.
_RESERVED_SHARED = 1024
_SIZES = {"U8": 1, "U16": 2, "64": 8, "128": 16}
# Copies land at once here. The shim is what finds a missing wait.
_WITHOUT_EFFECT = ("NOP", "DEPBAR", "LDGDEPBAR")


class Launch(NamedTuple):
    grid: tuple[int, int]
    threads: int
    arguments: int
    """Their address."""
    shared_bytes: int


def run(code, launch):
    """Returns how many instructions the warps issued, together."""
    issued = 0
    for y, x in itertools.product(range(launch.grid[1]), range(launch.grid[0])):
        shared = np.full(launch.shared_bytes, 0xCD, np.uint8)
        warps = [_Warp(launch, (x, y), shared, first) for first in range(0, launch.threads, 32)]
        with np.errstate(all="ignore"):
            for _ in itertools.zip_longest(*(warp.run(code) for warp in warps)):
                pass
        issued += sum(warp.issued for warp in warps)
    return issued


class _Warp:
    def __init__(self, launch, block, shared, first_thread):
        self.issued = 0
        self._launch, self._shared, self._r = launch, shared, Registers()
        self._sizes = np.zeros(_ARGUMENTS_AT // 4, np.uint32)
        self._sizes[:6] = launch.threads, 1, 1, *launch.grid, 1
        self._special = {"SR_CTAID.X": block[0], "SR_CTAID.Y": block[1], "SR_CgaCtaId": 0}
        self._special |= {"SR_LANEID": LANES, "SR_TID.X": first_thread + LANES}
        self._next, self._alive, self._joins = np.zeros(32, int), np.ones(32, bool), {}

    def run(self, code):
        """Yields at each barrier of the thread block."""
        while self._alive.any():
            place, lanes = self._choose(code)
            guard, opcode, operands = code[place]
            self.issued += 1
            self._next[lanes] += 1
            self._r.active = lanes & self._r.flag(guard)
            if opcode.startswith("BAR"):
                yield
            elif self._r.active.any():
                self._execute(*opcode.removeprefix("U").split("."), operands=operands)

    def _choose(self, code):
        """The earliest instruction whose lanes wait for no others, and those lanes."""
        for place in sorted(set(self._next[self._alive].tolist())):
            lanes = self._alive & (self._next == place)
            _, opcode, operands = code[place]
            if opcode != "BSYNC" or lanes[self._joins[operands[0]] & self._alive].all():
                return place, lanes
        raise AssertionError("the lanes wait for each other")

    def _execute(self, name, *flags, operands):
        r = self._r
        size = next((_SIZES[flag] for flag in flags if flag in _SIZES), 4)
        if name in OPERATIONS:
            if (result := OPERATIONS[name](r, flags, *operands)) is not None:
                r.set(operands[0], result)
        elif name in ("BRA", "CALL"):
            taken = r.active & r.flag(operands[0] if len(operands) == 2 else "PT")
            self._next[taken] = int(operands[-1], 0) // 16
        elif name == "RET":
            self._next[r.active] = r.word(operands[0])[r.active] // 16
        elif name == "EXIT":
            self._alive &= ~r.active
        elif name == "BSSY":
            self._joins[operands[0]] = r.active.copy()
        elif name == "BREAK":
            self._joins[operands[0]] &= ~r.active
        elif name in ("S2R", "S2UR"):
            r.set(operands[0], self._special[operands[1]])
        elif name in ("LDC", "LDS", "LDG", "LD"):
            for index, words in enumerate(self._load(operands[1], size).T):
                r.set(following(operands[0], index), words)
        elif name in ("STS", "STG"):
            words = [r.word(following(operands[1], index)) for index in range(-(-size // 4))]
            self._store(operands[0], size, np.stack(words, 1))
        elif name == "LDGSTS":
            self._store(operands[0], size, self._load(operands[1], size))
        elif name == "REDG" and "MAX" in flags:
            most = np.maximum(self._load(operands[0], 4)[:, 0], r.word(operands[1]))[r.active].max()
            self._store(operands[0], 4, np.full((32, 1), most))
        elif name not in ("BSYNC", *_WITHOUT_EFFECT):
            raise NotImplementedError(f"the interpreter lacks {name}")

    def _load(self, operand, size):
        words = np.zeros((32, -(-size // 4)), np.uint32)
        for row, address in self._places(operand, size, words):
            ctypes.memmove(row, address, size)
        return words

    def _store(self, operand, size, words):
        words = np.ascontiguousarray(words, np.uint32)
        for row, address in self._places(operand, size, words):
            ctypes.memmove(address, row, size)

    def _places(self, operand, size, words):
        """For each active lane, the host addresses of its row of `words` and of the operand."""
        r = self._r
        terms = operand[operand.rindex("[") + 1 : -1].split("+")
        at = sum(
            r.wide(term.removesuffix(".64")) if ".64" in term or "x" in term else r.word(term)
            for term in terms
        )[r.active]
        assert (at % size == 0).all(), f"a misaligned access to {operand}"
        if operand[0] == "[":
            at = (at & WORD) - _RESERVED_SHARED
            assert at.min() >= 0 and at.max() + size <= len(self._shared), "outside shared memory"
            at += self._shared.ctypes.data
        elif operand[0] == "c":
            at &= WORD
            arguments = self._launch.arguments - _ARGUMENTS_AT
            at += np.where(at < _ARGUMENTS_AT, self._sizes.ctypes.data, arguments)
        rows = words.ctypes.data + LANES[r.active] * words.strides[0]
        return zip(rows.tolist(), at.tolist(), strict=True)
