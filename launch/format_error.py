"""Measure each format's size and error on a Hugging Face language model's weights and gradients.

docs/convergence.md shows the main columns. Needs `transformers`, and downloads the model.
"""

import argparse
import pydoc_data.topics
from collections.abc import Iterable, Sequence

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
BATCHES = 6  # That Adam's second moment is taken from.
ADAM_EPSILON = 1e-8
Tensors = Sequence[torch.Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--sequences", type=int, default=4, help="in a batch")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--formats", nargs="+", choices=FORMAT_NAMES, help="by default all")
    args = parser.parse_args()
    try:
        tokens = sample_text(args.model, BATCHES * args.sequences, args.length)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    study = Study(model, [tokens[index::BATCHES] for index in reversed(range(BATCHES))])
    formats = [*map(fp8comm.get_format, args.formats or FORMAT_NAMES)]
    formats += VARIANTS * (not args.formats)
    with torch.no_grad():
        rows = [
            (study.norms(fmt), study.elements(fmt))
            for fmt in tqdm(formats, unit="format", disable=None)
        ]
    print(f"{args.model}: {len(study.matrices)} matrices, {study.tokens.numel()} tokens")
    for table in zip(*rows, strict=True):
        lines = [["format", *table[0]], ["---"] * (1 + len(table[0]))]
        lines += [[f"`{fmt}`", *row.values()] for fmt, row in zip(formats, table, strict=True)]
        print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


class Study:
    """A model's weights, its gradients on the last batch, and their second moment over all."""

    def __init__(self, model: torch.nn.Module, batches: Tensors) -> None:
        self.model, self.tokens = model, batches[-1]
        moments: dict[torch.Tensor, torch.Tensor] = {}
        for batch in tqdm(batches, unit="batch", disable=None):
            model.zero_grad()
            model(batch, labels=batch).loss.backward()
            self.matrices = layer_matrices(model)
            for matrix in self.matrices[::5]:
                moments[matrix] = moments.get(matrix, 0) + matrix.grad.square() / len(batches)
        self.weights = [matrix.detach().clone() for matrix in self.matrices]
        self.grads = [matrix.grad for matrix in self.matrices]
        self.adam_divisors = [moment.sqrt() + ADAM_EPSILON for moment in moments.values()]
        with torch.no_grad():
            self.true_log_odds = model(self.tokens).logits.log_softmax(-1)
        self.gaussian = torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0))

    def norms(self, fmt: fp8comm.Format) -> dict[str, str]:
        nbytes = 0
        for weight, matrix in zip(self.weights, self.matrices, strict=True):
            quantized = fp8comm.quantize(weight, fmt)
            quantized.dequantize(out=matrix)
            nbytes += quantized.nbytes
        row = {
            "bits per element": f"{8 * nbytes / sum(map(torch.numel, self.weights)):.2f}",
            "Gaussian": error([sent(self.gaussian, fmt)], [self.gaussian]),
            "weights": error(self.matrices, self.weights),
            "gradients": error((sent(grad, fmt) for grad in self.grads), self.grads),
            "gradients, stochastic": "–",
            "KL, weights": self.divergence(),
        }
        if not fmt.is_rotated:  # Those cannot round stochastically.
            rounding = fp8comm.StochasticRounding(seed=0)
            drawn = (sent(grad, fmt, rounding) for grad in self.grads)
            row["gradients, stochastic"] = error(drawn, self.grads)

        for weight, matrix in zip(self.weights, self.matrices, strict=True):
            matrix.copy_(weight)
        layers = max(
            (m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList)), key=len
        )
        with layers[len(layers) // 2].register_forward_pre_hook(
            lambda _, inputs: (sent(inputs[0], fmt), *inputs[1:])
        ):
            return row | {"KL, one activation": self.divergence()}

    def elements(self, fmt: fp8comm.Format) -> dict[str, str]:
        pairs = list(zip(self.grads[::5], self.adam_divisors, strict=True))
        true = [grad / divisor for grad, divisor in pairs]
        found = [sent(grad, fmt) / divisor for grad, divisor in pairs]
        worst = max((a - b).abs().max().item() for a, b in zip(found, true, strict=True))
        lost = sum(int(((sent(grad, fmt) == 0) & (grad != 0)).sum()) for grad in self.grads)

        is_small = torch.arange(self.gaussian.shape[1]) % 64 > 0
        uneven = self.gaussian * torch.where(is_small, 1, 10_000)
        pruned = self.gaussian * is_small
        return {
            "Adam's update": error(found, true),
            "its worst element": f"{worst:.2f}",
            "gradients lost to zero": f"{lost / sum(map(torch.numel, self.grads)):.3%}",
            "beside a large value": error([sent(uneven, fmt)[:, is_small]], [uneven[:, is_small]]),
            "zeros stay zero": "no" if sent(pruned, fmt)[:, ~is_small].any() else "yes",
        }

    def divergence(self) -> str:
        """Of the model's predictions from the true ones, for a token on average."""
        log_odds = self.model(self.tokens).logits.log_softmax(-1)
        terms = self.true_log_odds.exp() * (self.true_log_odds - log_odds)
        return f"{terms.sum(-1).mean():.5f}"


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


def sent(
    x: torch.Tensor, fmt: fp8comm.Format, rounding: fp8comm.StochasticRounding | None = None
) -> torch.Tensor:
    return fp8comm.quantize(x, fmt, rounding=rounding).dequantize()


def error(found: Iterable[torch.Tensor], true: Tensors) -> str:
    """‖found − true‖ / ‖true‖, over all the tensors together."""
    lost = sum((a - b).square().sum().item() for a, b in zip(found, true, strict=True))
    return f"{(lost / sum(x.square().sum().item() for x in true)) ** 0.5:.2%}"


if __name__ == "__main__":
    main()
