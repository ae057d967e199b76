"""A trainer, engines, and the loop that keeps them in step."""

import concurrent.futures
import copy
import faulthandler
import json
import multiprocessing
import signal
import tempfile

import peft
import torch
import transformers
import vllm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from tests.frameworks.vllm_on_cpu import FORK
from tests.frameworks.vllm_on_cpu.probe import PROMPT, Probe
from tests.unit.weight_sync.helpers import fp8_checkpoint

STEPS, HANG_SECONDS = 20, 300
SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
CONFIGS = {
    "dense": transformers.Qwen3Config(
        **SIZES, head_dim=32, attention_bias=True, tie_word_embeddings=True
    ),
    "tiles": transformers.Qwen3Config(**SIZES | {"hidden_size": 256}, head_dim=128),
    "llama": transformers.LlamaConfig(**SIZES),  # vLLM runs it by its Transformers backend.
    "experts": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS),
}
OPTIONS = {
    "weight_transfer_config": {"backend": "fp8comm"},
    "worker_extension_cls": f"{Probe.__module__}.Probe",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "max_model_len": 64,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 4 << 20,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


class Trainer:
    def __init__(self, kind, has_lora=False, is_sharded=False):
        torch.manual_seed(0)
        self.model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind])
        self.kind, self.has_lora, self.folder = kind, has_lora, tempfile.mkdtemp(dir=".")
        if has_lora:
            options = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj", "down_proj"])
            self.model = peft.get_peft_model(self.model, options)
        self.twin = copy.deepcopy(self.model)
        self.save()
        if is_sharded:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4 if has_lora else 3e-6)

    def step(self):
        tokens = torch.randint(512, (1, 8))
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.save()

    def save(self):
        """A checkpoint that fp8comm has no part in."""
        state = self.model.state_dict().items()
        self.twin.load_state_dict({k: getattr(x, "full_tensor", x.clone)() for k, x in state})
        model = copy.deepcopy(self.twin)
        model = model.merge_and_unload() if self.has_lora else model
        state = model.bfloat16().state_dict()
        if self.kind == "tiles":
            state = fp8_checkpoint(state, [name for name in state if name.endswith("proj.weight")])
            model.config.quantization_config = {
                "quant_method": "fp8",
                "weight_block_size": [128, 128],
                "activation_scheme": "dynamic",
            }
        model.save_pretrained(self.folder, state_dict=state)


class Engines:
    """A client for several engines, which sends its requests as JSON, and to all at once."""

    def __init__(self, *engines):
        self.engines = list(engines)

    def __getattr__(self, method):
        def request(*arguments):
            arguments = json.loads(json.dumps(arguments))
            calls = [getattr(LLMWeightSyncClient(llm), method) for llm in self.engines]
            with concurrent.futures.ThreadPoolExecutor() as threads:
                list(threads.map(lambda call: call(*arguments), calls))

        return request


def start(folder, **options):
    return vllm.LLM(folder, **OPTIONS | options)


def connect(client, sender, source=None, rank=0, **options):
    # Imported only now, so that a worker can have found the backend only by its entry point.
    from fp8comm.integrations.vllm import InitInfo

    options = options if "folder" in options else {"address": "127.0.0.1", **options}
    info = InitInfo(sender, timeout=60, rank=rank, **options)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)


def generate(llm, prompt=PROMPT):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)


def differences(llm, trainer):
    generate(llm)
    return {x for names in llm.collective_rpc("differences", args=(trainer.folder,)) for x in names}


def follow(llm, trainer, backend, steps=STEPS):
    """After each step the engine equals a fresh load, and but for the first got only changes."""
    for step in range(steps):
        trainer.step()
        if llm and step in (0, steps - 1):
            assert "logits" in differences(llm, trainer)
        backend.send_weights(f"step {step}")
        if llm:
            assert not (found := differences(llm, trainer)), (step, found)
            assert llm.get_weight_version() == f"step {step}"
            assert step == 0 or max(llm.collective_rpc("dense_share")) < 0.6
    if llm:
        shares = llm.collective_rpc("mirror_share")
        print(f"mirror / share: {shares}; reload: {backend.reload_seconds:.3f} s")
        return shares
    return None


def in_forks(*functions):
    def run(function):
        faulthandler.register(signal.SIGALRM, chain=True)  # A hang ends with its stacks.
        signal.alarm(HANG_SECONDS)
        try:
            function()
        finally:
            for worker in multiprocessing.active_children():
                worker.kill()
                worker.join()

    forks = [FORK.Process(target=run, args=(function,)) for function in functions]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
    assert not any(fork.exitcode for fork in forks)
