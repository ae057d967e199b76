"""An instruction's operands and modifiers, which keep track of what has been interpreted.

An instruction is refused unless its model has read every one of them. So no model can pass over a
part of an instruction that it does not know.
"""

import functools
import re

PREDICATE = r"(!?)(U?P[0-6T])"


@functools.cache
def _groups(pattern, text):
    match = re.fullmatch(pattern, text)
    return match and match.groups()


class UnmodelledError(NotImplementedError):
    """The interpreter does not know what an instruction, or a part of it, does."""


class Operand:
    __slots__ = ("_text", "is_read")

    def __init__(self, text):
        self._text, self.is_read = text, False

    def __repr__(self):
        return self._text

    def looks_like(self, pattern):
        return _groups(pattern, self._text) is not None

    def read(self, pattern):
        """The groups of `pattern`, which must match all of the operand."""
        groups = _groups(pattern, self._text)
        if groups is None:
            raise UnmodelledError(f"the operand {self._text} is not of the form {pattern}")
        self.is_read = True
        return groups


class Modifiers:
    """The suffixes of an opcode. A model takes them from the front, in their order."""

    def __init__(self, names):
        self.left = list(names)

    def take(self, *choices):
        """The next modifier if it is one of these, else None."""
        return self.left.pop(0) if self.left and self.left[0] in choices else None

    def need(self, *choices):
        if (taken := self.take(*choices)) is None:
            raise UnmodelledError(f"one of the modifiers {choices} must precede {self.left}")
        return taken

    def need_all(self, names):
        for name in names.split("."):
            self.need(name)


def interpret(model, state, modifiers, operands):
    """Calls `model(state, modifiers, *operands)`, and refuses whatever that leaves unread."""
    modifiers, operands = Modifiers(modifiers), list(map(Operand, operands))
    try:
        model(state, modifiers, *operands)
    except (TypeError, ValueError) as error:  # From unpacking the operands.
        raise UnmodelledError(f"its model does not take these operands: {error}") from error
    if unread := modifiers.left + [operand for operand in operands if not operand.is_read]:
        raise UnmodelledError(f"its model ignores {unread}")
