"""Interprets a launch of sm_90 machine code on the host's memory, a warp at a time."""

import ctypes
import itertools
from typing import NamedTuple

import numpy as np

from tests.cuda.sass import arithmetic
from tests.cuda.sass.registers import (
    INTEGER,
    LANES,
    REGISTER,
    WORD,
    Registers,
    immediate,
    is_any,
    signed,
)
from tests.cuda.sass.syntax import Operand, UnmodelledError, interpret

_ARGUMENTS_AT = 0x210  # In the constant bank.
_RESERVED_SHARED = 1024
_SIZES = {"U8": 1, "U16": 2, "64": 8, "128": 16}
# What precedes an address in each kind of memory. A descriptor only holds hints for the cache.
_GLOBAL, _SHARED, _CONSTANT = r"desc\[UR\d+\]", "", r"c\[0x0\]"
_JOIN = r"(B\d+)"
_CONTROL = ("BRA", "CALL", "RET", "EXIT", "BAR", "BSSY", "BREAK", "BSYNC")


class Launch(NamedTuple):
    grid: tuple[int, int]
    threads: int
    arguments: int
    """Their address."""
    shared_bytes: int
    log2_error: float = 0.0
    exp2_error: float = 0.0
    """How far those approximate functions are off: the first absolutely, the second relatively."""


def run(code, launch):
    """Returns how many instructions the warps issued, together."""
    issued = 0
    for y, x in itertools.product(range(launch.grid[1]), range(launch.grid[0])):
        shared = np.full(launch.shared_bytes, 0xCD, np.uint8)
        warps = [Warp(launch, (x, y), shared, first) for first in range(0, launch.threads, 32)]
        with np.errstate(all="ignore"):
            for _ in itertools.zip_longest(*(warp.run(code) for warp in warps)):
                pass
        issued += sum(warp.issued for warp in warps)
    return issued


class Warp:
    def __init__(self, launch, block, shared, first_thread):
        self.issued = 0
        self._launch, self._shared = launch, shared
        self.registers = self._r = Registers(launch.log2_error, launch.exp2_error)
        self._sizes = np.zeros(_ARGUMENTS_AT // 4, np.uint32)
        self._sizes[:6] = launch.threads, 1, 1, *launch.grid, 1
        self._shared_at, self._sizes_at = shared.ctypes.data, self._sizes.ctypes.data
        self._special = {"SR_CTAID.X": block[0], "SR_CTAID.Y": block[1], "SR_CgaCtaId": 0}
        self._special |= {"SR_LANEID": LANES, "SR_TID.X": first_thread + LANES}
        self._next, self._alive, self._joins = np.zeros(32, int), np.ones(32, bool), {}

    def run(self, code):
        """Yields at each barrier of the thread block."""
        while is_any(self._alive):
            start, lanes = self._choose(code)
            # The choice holds until these lanes branch, or catch up with others.
            others = set(self._next[self._alive & ~lanes].tolist())
            end = start + 1
            if not code[start].opcode.startswith(_CONTROL):
                while end not in others and not code[end].opcode.startswith(_CONTROL):
                    end += 1
            self.issued += end - start
            self._next[lanes] = end
            for instruction in code[start:end]:
                guard = instruction.guard
                self._r.active = lanes if guard == "PT" else lanes & self._r.flag(Operand(guard))
                if is_any(self._r.active):
                    self.execute(instruction)
                    if instruction.opcode.startswith("BAR"):
                        yield

    def execute(self, instruction):
        """Runs it on the active lanes, or refuses it. With none, it is only checked."""
        name, *modifiers = instruction.opcode.split(".")
        try:
            if name in arithmetic.MODELS:
                interpret(arithmetic.MODELS[name], self._r, modifiers, instruction.operands)
            elif name in self._MODELS:
                interpret(self._MODELS[name], self, modifiers, instruction.operands)
            else:
                raise UnmodelledError("it has no model")
        except UnmodelledError as error:
            text = f"{instruction.opcode} {', '.join(instruction.operands)}"
            raise UnmodelledError(f"cannot interpret `{text}`: {error}") from error

    def _choose(self, code):
        """The earliest instruction whose lanes wait for no others, and those lanes."""
        for place in sorted(set(self._next[self._alive].tolist())):
            lanes = self._alive & (self._next == place)
            _, opcode, operands = code[place]
            if opcode != "BSYNC" or lanes[self._joins[operands[0]] & self._alive].all():
                return place, lanes
        raise AssertionError("the lanes wait for each other")

    # Control.

    def _where(self, condition):
        """The active lanes, less those that fail a predicate among the operands."""
        return self._r.active & self._r.flag(*condition) if condition else self._r.active

    def _branch(self, modifiers, *operands):
        *condition, target = operands
        self._next[self._where(condition)] = immediate(target) // 16

    def _call(self, modifiers, target):
        modifiers.need_all("REL.NOINC")
        self._branch(modifiers, target)

    def _return(self, modifiers, target, base):
        modifiers.need_all("REL.NODEC")
        active = self._r.active
        self._next[active] = (self._r.word(target)[active] + immediate(base)) // 16

    def _exit(self, modifiers):
        self._alive &= ~self._r.active

    def _open_join(self, modifiers, join, end):
        immediate(end)  # The lanes meet at whichever BSYNC names the join.
        self._joins[join.read(_JOIN)[0]] = self._r.active.copy()

    def _leave_join(self, modifiers, *operands):
        *condition, join = operands
        (name,) = join.read(_JOIN)
        self._joins[name] = self._joins.get(name, False) & ~self._where(condition)

    def _barrier(self, modifiers, number):
        modifiers.need_all("SYNC.DEFER_BLOCKING")
        number.read("0x0")

    def _read_special(self, modifiers, out, source):
        (name,) = source.read(f"({'|'.join(self._special)})")
        self._r.set(out, self._special[name])

    # Memory.

    def _await_copies(self, modifiers, counter, pending):
        """Copies land at once here. The shim is what finds a missing wait."""
        modifiers.need("LE")
        counter.read("SB0")
        immediate(pending)

    def _load_constant(self, modifiers, out, place):
        self._r.set(out, *self._load(_CONSTANT, place, _size(modifiers)).T)

    def _load_shared(self, modifiers, out, place):
        self._r.set(out, *self._load(_SHARED, place, _size(modifiers)).T)

    def _load_global(self, modifiers, out, place):
        modifiers.need("E")
        self._r.set(out, *self._load(_GLOBAL, place, _size(modifiers)).T)

    def _store_shared(self, modifiers, place, source):
        self._store_registers(_SHARED, place, _size(modifiers), source)

    def _store_global(self, modifiers, place, source):
        modifiers.need("E")
        self._store_registers(_GLOBAL, place, _size(modifiers), source)

    def _copy(self, modifiers, to, source):
        modifiers.need("E")
        modifiers.take("BYPASS")  # Of a cache.
        size = _size(modifiers)
        self._store(_SHARED, to, size, self._load(_GLOBAL, source, size))

    def _raise_global(self, modifiers, place, source):
        modifiers.need_all("E.MAX.S32.STRONG.GPU")
        offers = signed(self._r.word(source))
        # Lanes may name the same word, so they take turns.
        for lane, address in zip(LANES[self._r.active], self._find(_GLOBAL, place, 4), strict=True):
            word = ctypes.c_int32.from_address(address)
            word.value = max(word.value, offers[lane])

    def _load(self, space, place, size):
        words, addresses = np.zeros((32, -(-size // 4)), np.uint32), self._find(space, place, size)
        if len(set(addresses)) == 1:
            words.view(np.uint8)[:, :size] = memoryview(ctypes.string_at(addresses[0], size))
            return words
        for row, address in zip(self._rows(words), addresses, strict=True):
            ctypes.memmove(row, address, size)
        return words

    def _store(self, space, place, size, words):
        words = np.ascontiguousarray(words, np.uint32)
        for row, address in zip(self._rows(words), self._find(space, place, size), strict=True):
            ctypes.memmove(address, row, size)

    def _store_registers(self, space, place, size, first):
        self._store(space, place, size, np.stack(self._r.words(first, -(-size // 4)), 1))

    def _rows(self, words):
        """The host address of each active lane's row."""
        return (words.ctypes.data + LANES[self._r.active] * words.strides[0]).tolist()

    def _find(self, space, place, size):
        """The host address that `place` names in each active lane."""
        (terms,) = place.read(rf"{space}\[([^][]+)\]")
        at = sum(map(self._address_term, map(Operand, terms.split("+"))))[self._r.active]
        assert not is_any(at % size != 0), f"a misaligned access to {place}"
        if space == _SHARED:
            at = (at & WORD) - _RESERVED_SHARED
            assert not is_any((at < 0) | (at > len(self._shared) - size)), "outside shared memory"
            at += self._shared_at
        elif space == _CONSTANT:
            at &= WORD
            arguments = self._launch.arguments - _ARGUMENTS_AT
            at += np.where(at < _ARGUMENTS_AT, self._sizes_at, arguments)
        return at.tolist()

    def _address_term(self, term):
        if term.looks_like(INTEGER):
            return self._r.wide(term)
        register, is_wide = term.read(rf"({REGISTER})(\.64)?")
        return self._r.named(register, 2 if is_wide else 1)

    _MODELS = {  # noqa: RUF012
        "BRA": _branch,
        "CALL": _call,
        "RET": _return,
        "EXIT": _exit,
        "BAR": _barrier,
        "BSSY": _open_join,
        "BREAK": _leave_join,
        "DEPBAR": _await_copies,
        "BSYNC": lambda self, modifiers, join: join.read(_JOIN),  # `_choose` does the waiting.
        **dict.fromkeys(("NOP", "LDGDEPBAR"), lambda self, modifiers: None),
        **dict.fromkeys(("S2R", "S2UR"), _read_special),
        **dict.fromkeys(("LDC", "ULDC"), _load_constant),
        **dict.fromkeys(("LDG", "LD"), _load_global),
        "LDS": _load_shared,
        "STS": _store_shared,
        "STG": _store_global,
        "LDGSTS": _copy,
        "REDG": _raise_global,
    }


def _size(modifiers):
    return _SIZES.get(modifiers.take(*_SIZES), 4)
