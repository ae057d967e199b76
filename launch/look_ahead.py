"""Why 2-bit weight differences lower the training job's loss: five runs in one process.

Each takes its gradients, exactly, at the true weights plus an offset. docs/convergence.md explains.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from helpers import options, pages
from helpers.corpus import Corpus
from helpers.model import Transformer
from torch import Tensor, nn
from tqdm import trange
from train import schedule

import fp8comm

Offset = Callable[[int, Tensor], Tensor]
"""For a matrix's index and its last update."""


def differences(new_signs: bool = False, mirrored: bool = False) -> Offset:
    """How far the kept copy is from the true weights."""
    errors, generator = defaultdict[int, Tensor](lambda: torch.zeros(())), torch.Generator()

    def offset(index: int, update: Tensor) -> Tensor:
        signs = 1 - 2 * new_signs * torch.randint(2, update.shape[-1:], generator=generator)
        sent = update - errors[index]
        errors[index] = fp8comm.quantize(sent * signs, "int2_hadamard").dequantize() * signs - sent
        return -errors[index] if mirrored else errors[index]

    return offset


def train(offset: Offset, seed: int, steps: int) -> tuple[float, float]:
    """The held-out loss, and the offset's effect on the loss as a share of one more update's."""
    torch.manual_seed(seed)
    model, corpus = Transformer(128, 2, 64), Corpus(None, 64)
    matrices = [each.weight for each in model.modules() if isinstance(each, nn.Linear)]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def loss(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    true, slopes = [each.detach().clone() for each in matrices], torch.zeros(2)
    for step in trange(steps, leave=False, disable=None):
        last, true = true, [each.detach().clone() for each in matrices]
        updates = list(map(torch.sub, true, last))
        offsets = list(itertools.starmap(offset, enumerate(updates)))
        for matrix, each in zip(matrices, offsets, strict=True):
            matrix.data += each
        for rank in (0, 1):  # The training job's batches.
            torch.manual_seed(hash((seed, step, rank)))
            (loss(corpus.sample(8)) / 2).backward()
        for matrix, weights, *directions in zip(matrices, true, offsets, updates, strict=True):
            slopes += (torch.stack(directions) * matrix.grad).sum((1, 2))
            matrix.data.copy_(weights)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 2e-3 * schedule(step, steps)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return loss(corpus.held_out(256)).item(), (slopes[0] / slopes[1]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=options.positive, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def run(offset: Offset) -> tuple[float, float]:
        return train(offset, args.seed, args.steps)

    stock, quantized = run(lambda _, update: 0 * update), run(differences())
    runs = {
        "none": stock,
        "the error of 2-bit differences": quantized,
        "that error, negated": run(differences(mirrored=True)),
        "that error, with new signs at each step": run(differences(new_signs=True)),
        "as much look-ahead, without quantizing": run(lambda _, update: quantized[1] * update),
    }
    rows = (
        {"offset": name, "look-ahead": f"{ahead:+.3f}", "loss": f"{loss / stock[0] - 1:+.2%}"}
        for name, (loss, ahead) in runs.items()
    )
    print(pages.table(rows))


if __name__ == "__main__":
    main()
