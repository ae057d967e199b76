"""torchtitan's Llama 3 and Qwen3 with experts, cut to two layers, and a text to learn."""

import dataclasses

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import Optim
from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import CosSinRoPE
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

CONTEXT, VOCABULARY, WIDTH = 64, 128, 256


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, **kwargs):
        super().__init__()


class Walks(BaseDataLoader):
    """Each token is the one before it plus 0 to 7."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        repeat: bool = True

    def __init__(self, config, *, dp_rank, num_tokens_per_microbatch, **kwargs):
        self.rank, self.tokens, self.batches = dp_rank, num_tokens_per_microbatch, 0

    def __iter__(self):
        while True:
            self.batches += 1
            generator = torch.Generator().manual_seed(1000 * self.batches + self.rank)
            text = torch.randint(8, (self.tokens + 1,), generator=generator).cumsum(0) % VOCABULARY
            yield TokenizedTrainingMicrobatch(
                input=text[:-1],
                labels=text[1:],
                positions=torch.arange(self.tokens) % CONTEXT,
                padding_mask=torch.zeros(self.tokens, dtype=torch.bool),
                loss_token_counts=torch.tensor(self.tokens),
                routing_token_counts=torch.tensor([self.tokens]),
            )

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def model(name, parallelism):
    flavors, flavor = (llama3, "debugmodel") if name == "llama" else (qwen3, "debugmodel_moe")
    config = flavors.build_model_config(flavor, parallelism=parallelism, seq_len=CONTEXT)
    config.layers, config.local_compile_regions = config.layers[:2], []
    config.vocab_size = config.tok_embeddings.num_embeddings = VOCABULARY
    config.lm_head.out_features = VOCABULARY
    if name == "experts":
        config.layers = qwen3._build_qwen3_moe_layers(
            n_layers=2,
            dim=WIDTH,
            n_heads=4,
            n_kv_heads=2,
            head_dim=64,
            moe_hidden_dim=128,
            num_experts=4,
            top_k=2,
            attn_backend="varlen",
            rope=CosSinRoPE.Config(dim=64, max_context_length=CONTEXT, theta=1e6),
            enable_sp=parallelism.enable_sequence_parallel,
            enable_ep=parallelism.expert_parallel_degree > 1,
        )
    return config


def trainer(name, steps, tokens, **degrees):
    parallelism = ParallelismConfig(**degrees)
    return Trainer.Config(
        model=model(name, parallelism),
        parallelism=parallelism,
        loss=ChunkedLossWrapper.Config(
            loss_fn=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY), num_chunks=2
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=2e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=tokens, max_context_length=CONTEXT, steps=steps
        ),
        hf_assets_path=".",
        tokenizer=NoTokenizer.Config(),
        dataloader=Walks.Config(),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )
