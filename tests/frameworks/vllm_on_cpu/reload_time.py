"""Times the backend's reload beside vLLM's own. `python -m tests.frameworks.test_vllm` runs it."""

import os
import statistics
import time

import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient
from vllm.model_executor.model_loader.reload import inplace

import fp8comm
from tests.frameworks.vllm_on_cpu.loop import connect, in_forks, start
from tests.unit.weight_sync.helpers import nudge

SMOLLM2_135M = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


def measure(mode, model):
    os.environ["VLLM_RELOAD_MODE"] = mode
    llm = start("model", kv_cache_memory_bytes=32 << 20)
    sender, state = fp8comm.WeightSender(model), model.state_dict()
    backend, rows = connect(LLMWeightSyncClient(llm), sender), []

    def vllms_own(worker):
        with set_current_vllm_config(config := worker.vllm_config):
            inplace.reload_weights_from_iterator(config, worker.get_model(), state.items(), True)

    backend.send_weights()
    for step in range(7):
        for weight in model.parameters():
            nudge(weight.view(-1)[step::50], 1)
        began = time.perf_counter()
        backend.send_weights()
        sent = time.perf_counter()
        llm.collective_rpc(vllms_own)
        rows.append((sent - began, backend.reload_seconds, time.perf_counter() - sent))
    whole, ours, theirs = (1000 * statistics.median(column) for column in zip(*rows, strict=True))
    print(
        f"{mode}: {sender.counters.changed_share:.1%} changed; send_weights {whole:.0f} ms, of "
        f"which the reload {ours:.0f} ms; vLLM's reload from whole tensors {theirs:.0f} ms"
    )


if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_config(SMOLLM2_135M, dtype=torch.bfloat16)
    model.save_pretrained("model")
    for mode in "direct", "layerwise":
        in_forks(lambda mode=mode: measure(mode, model))
