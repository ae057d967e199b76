"""Measure each format's size and error on a Hugging Face language model's weights and gradients.

Prints the table of docs/formats.md. Needs `transformers`, and downloads the model.
"""

import argparse
import pydoc_data.topics
from collections.abc import Sequence

import torch
import transformers
from tqdm import tqdm

import fp8comm
from fp8comm.formats import FORMAT_NAMES

VARIANTS = (
    fp8comm.get_format("mxfp8", element="e5m2"),
    fp8comm.get_format("mxfp8", scale_rounding="floor"),
    fp8comm.get_format("mxfp4", scale_rounding="floor"),
)
COLUMNS = (
    "format",
    "bits per element",
    "weights",
    "gradients",
    "worst gradient",
    "gradients lost to zero",
    "gradients, stochastic",
    "loss",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    args = parser.parse_args()
    try:
        tokens = sample_text(args.model, args.sequences, args.length)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    model(tokens, labels=tokens).loss.backward()
    matrices = layer_matrices(model)
    weights = [matrix.detach().clone() for matrix in matrices]
    grads = [matrix.grad for matrix in matrices]
    formats = [*map(fp8comm.get_format, FORMAT_NAMES), *VARIANTS]

    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    with torch.no_grad():
        for fmt in tqdm(formats, unit="format", disable=None):
            nbytes = 0
            for weight, matrix in zip(weights, matrices, strict=True):
                quantized = fp8comm.quantize(weight, fmt)
                quantized.dequantize(out=matrix)
                nbytes += quantized.nbytes
            bits = 8 * nbytes / sum(weight.numel() for weight in weights)
            loss = model(tokens, labels=tokens).loss
            rows.append([f"`{fmt}`", f"{bits:.2f}", *errors(weights, grads, fmt), f"{loss:.3f}"])
    print(f"{args.model}: {len(matrices)} matrices, {tokens.numel()} tokens\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def sample_text(model: str, sequences: int, length: int) -> torch.Tensor:
    """Evenly spaced passages of the language reference that comes with Python."""
    text = "\n".join(page for _, page in sorted(pydoc_data.topics.topics.items()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
    if sequences < 1 or length < 2 or sequences * length > len(tokens):
        raise ValueError(f"cannot take {sequences} sequences of {length} from {len(tokens)} tokens")
    return tokens.unfold(0, length, len(tokens) // sequences)[:sequences].contiguous()


def layer_matrices(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Every parameter of two or more dimensions but the embeddings."""
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    used = (p for p in model.parameters() if p.grad is not None)
    return [p for p in used if p.dim() > 1 and id(p) not in embeddings]


def errors(
    weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], fmt: fp8comm.Format
) -> list[str]:
    of_grads = tally(grads, fmt)
    shares = (
        relative_error(tally(weights, fmt).sum(0)),
        relative_error(of_grads.sum(0)),
        max(map(relative_error, of_grads)),
        float(of_grads[:, 2].sum()) / sum(grad.numel() for grad in grads),
    )
    cells = [f"{share:.2%}" for share in shares]
    if fmt.is_rotated:  # These cannot round stochastically.
        return [*cells, "–"]
    drawn = tally(grads, fmt, fp8comm.StochasticRounding(seed=0))
    return [*cells, f"{relative_error(drawn.sum(0)):.2%}"]


def tally(
    tensors: Sequence[torch.Tensor],
    fmt: fp8comm.Format,
    rounding: fp8comm.StochasticRounding | None = None,
) -> torch.Tensor:
    """For each tensor: its squared error, its squared norm, and how many values became zero."""
    rows = []
    for x in tensors:
        y = fp8comm.quantize(x, fmt, rounding=rounding).dequantize()
        zeroed = x.count_nonzero() - y.count_nonzero()
        rows.append([y.sub_(x).square_().sum().item(), x.square().sum().item(), zeroed.item()])
    return torch.tensor(rows, dtype=torch.float64)


def relative_error(totals: torch.Tensor) -> float:
    return float((totals[0] / totals[1]).nan_to_num().sqrt())


if __name__ == "__main__":
    main()
