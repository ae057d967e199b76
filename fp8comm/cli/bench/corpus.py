"""Text to train on: a file, or the Python reference that comes with every interpreter."""

import pydoc_data.topics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

HELD_OUT = 0.1


class Corpus:
    def __init__(
        self, path: Path | None, context: int, encode: Callable[[str], Sequence[int]] = str.encode
    ) -> None:
        tokens = torch.tensor(list(encode(read(path))), dtype=torch.int64)
        held_out = int(len(tokens) * HELD_OUT)
        if held_out <= context:
            raise ValueError(
                f"the text has {len(tokens)} tokens, but a context of {context} needs "
                f"{round((context + 1) / HELD_OUT)}; give more text, or a smaller --context"
            )
        # Every window of context + 1 tokens, as a view.
        self._training = tokens[:-held_out].unfold(0, context + 1, 1)
        self._held_out = tokens[-held_out:].unfold(0, context + 1, 1)

    def sample(self, count: int) -> torch.Tensor:
        """Training sequences, drawn with torch's global generator."""
        return self._training[torch.randint(len(self._training), (count,))]

    def held_out(self, count: int) -> torch.Tensor:
        """Sequences at even intervals of the text's end, which `sample` never draws from."""
        return self._held_out[torch.arange(count) * len(self._held_out) // count]


def read(path: Path | None) -> str:
    if path is None:
        paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs))  # Topics repeat each other.
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the text {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
