"""The language model that benchmarks train: a small byte-level transformer, or Hugging Face's."""

import importlib.util
import math
from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import nn

from fp8comm.cli.bench.corpus import Corpus

VOCABULARY = 256
HEAD_WIDTH = 32


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The number of heads is left open, as tensor parallelism divides it.
        q, k, v = (
            layer(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width)
        self.norm2, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    """Maps bytes of shape (batch, length) to logits for the byte after each."""

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        if width % HEAD_WIDTH:
            raise ValueError(f"the width must be a multiple of {HEAD_WIDTH}, but is {width}")
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(args: Namespace) -> tuple[nn.Module, Corpus]:
    """The model that `args.model` names, or else the built-in one; and the text to train it on."""
    torch.manual_seed(args.seed)
    if not args.model:
        return Transformer(args.width, args.depth, args.context), Corpus(args.text, args.context)
    if not importlib.util.find_spec("transformers"):
        raise ValueError("--model needs transformers: pip install transformers")
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    corpus = Corpus(args.text, args.context, lambda text: tokenizer.encode(text, verbose=False))
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.context > (limit := getattr(model.config, "max_position_embeddings", math.inf)):
        raise ValueError(f"--context is {args.context}, but {args.model} takes at most {limit}")
    model.config.use_cache = False
    return model.train(), corpus


def next_token_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    output = model(batch[:, :-1])
    logits = output if isinstance(output, torch.Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
