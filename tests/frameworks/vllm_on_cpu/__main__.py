"""`python -m tests.frameworks.vllm_on_cpu [CASE ...]`: trains tiny models, and serves them on vLLM.

Importing vLLM is slow, so it is done once, and each case runs in a fork.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import requests
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import vllm
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient, LLMWeightSyncClient
from vllm.model_executor.layers.quantization import get_quantization_config

import fp8comm
from tests.frameworks.ranks import free_port
from tests.frameworks.vllm_on_cpu import FORK
from tests.frameworks.vllm_on_cpu.loop import (
    CONFIGS,
    OPTIONS,
    STEPS,
    Engines,
    Trainer,
    connect,
    differences,
    follow,
    generate,
    in_forks,
    start,
)
from tests.frameworks.vllm_on_cpu.probe import PROMPT


def training(kind, mode, size, steps=STEPS, **options):
    os.environ["VLLM_RELOAD_MODE"] = mode
    trainer = Trainer(kind)
    llm = start(trainer.folder, tensor_parallel_size=size, **options)
    backend = connect(LLMWeightSyncClient(llm), fp8comm.WeightSender(trainer.model))
    assert all(0.99 < share < 1.1 for share in follow(llm, trainer, backend, steps))
    if size == 1:  # What a failed reload leaves must not be quantized or reordered in the next.
        llm.collective_rpc("fail_once", args=("reload", 0))
        with pytest.raises(RuntimeError, match="planted"):
            backend.send_weights()
        follow(None, trainer, backend, 1)
        assert not differences(llm, trainer)


def fp8_checkpoint():
    trainer = Trainer("tiles")
    llm = start(trainer.folder, tensor_parallel_size=2)
    client = LLMWeightSyncClient(llm)
    with pytest.raises(RuntimeError, match=r"do not fill.*weight_scale_inv"):
        connect(client, fp8comm.WeightSender(trainer.model))
    sender = fp8comm.WeightSender(trainer.model, fmt="fp8_tile", scale_suffix="_scale_inv")
    assert max(follow(llm, trainer, connect(client, sender), 3)) < 1.1


def misfits():
    """Senders that would leave the engine with other weights than the trainer's."""
    trainer = Trainer("dense")
    stored = {name: x.bfloat16() for name, x in trainer.model.state_dict().items()}
    safetensors.torch.save_file(stored, f"{trainer.folder}/model.safetensors")  # With its head.
    llm = start(trainer.folder)
    client = LLMWeightSyncClient(llm)
    with pytest.raises(RuntimeError, match="vLLM ties them"):
        connect(client, fp8comm.WeightSender(stored))
    llm.collective_rpc("skip_unknown_scales")
    with pytest.raises(RuntimeError, match=r"ignores their .*weight_scale_inv"):
        sender = fp8comm.WeightSender(trainer.model, fmt="fp8_tile", scale_suffix="_scale_inv")
        connect(client, sender)


def unfilled():
    """Layers and loaders like those of models that the stand-in kernels cannot run."""
    from vllm.model_executor.model_loader import reload

    from fp8comm.integrations.vllm import filling

    def built(loader, **shapes):
        layer = torch.nn.Module()
        for name, shape in shapes.items():
            layer.register_parameter(name, torch.nn.Parameter(torch.ones(shape), False))
            getattr(layer, name).weight_loader = loader
        reload.record_metadata_for_reloading(layer)
        return layer

    def missing(layer, reported):
        return list(filling._unloaded(layer, dict(layer.named_parameters()), reported))

    mixer = built(lambda param, loaded_weight: param.copy_(loaded_weight), A_log=2, D=2)
    mixer.derived = torch.nn.Parameter(torch.ones(2))  # As MLA's `W_UV`.
    assert missing(mixer, {"D"}) == ["A_log"]

    reload.initialize_layerwise_reload(mixer, defer_processing=True)
    mixer.D.weight_loader(mixer.D, torch.ones(2))
    mixer.A_log.data.copy_(torch.ones(2))  # As gpt-oss loads its experts.
    assert missing(mixer, {"A_log", "D"}) == missing(mixer, None) == ["A_log"]

    experts = built(lambda param, loaded_weight, expert_id: None, w2_weight=(2, 3, 3))
    reload.initialize_layerwise_reload(experts, defer_processing=True)
    for expert, expected in enumerate([["w13_weight or w2_weight"], []]):
        experts.w2_weight.weight_loader(experts.w2_weight, torch.ones(3, 3), expert)
        assert missing(experts, set()) == expected


def other_trainer():
    """A worker gives up in time, though a leftover job keeps writing to its folder."""
    from fp8comm.integrations.vllm.protocol import Greeting, Update
    from fp8comm.integrations.vllm.worker import WorkerEngine

    other, pull = fp8comm.WeightSender({"w": torch.ones(4, 4)}), fp8comm.WeightFolder.pull

    def push_and_pull(folder, *args, **kwargs):
        assert other.step < 100
        folder.push(other)
        time.sleep(0.05)
        return pull(folder, *args, **kwargs)

    worker, update = mock.Mock(_greeting=Greeting("", False, 0.2)), Update("1", 1)
    patch = mock.patch.object(fp8comm.WeightFolder, "pull", push_and_pull)
    with patch, pytest.raises(TimeoutError, match="no other trainer"):
        WorkerEngine._read(worker, fp8comm.WeightReceiver(), update, "leftover")


def prefix_cache():
    trainer = Trainer("dense")
    llm = start(trainer.folder, enable_prefix_caching=True, max_model_len=320)
    backend = connect(LLMWeightSyncClient(llm), fp8comm.WeightSender(trainer.model))
    # The stand-in kernels cannot continue a cached prefix, so this looks at the cache itself.
    blocks = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    generate(llm, list(range(300)))
    assert len(blocks.cached_block_hash_to_block) > 0
    follow(None, trainer, backend, 1)
    assert len(blocks.cached_block_hash_to_block) == 0


def server():
    """`vllm serve` with the manual's flags, and vLLM's client for HTTP."""
    trainer, port = Trainer("dense"), free_port()
    url = f"http://127.0.0.1:{port}"

    def serve():
        os.environ |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        os.setpgid(0, 0)
        sys.argv = ["vllm", "--model", trainer.folder, "--host", "127.0.0.1", f"--port={port}"]
        for name, value in (OPTIONS | {"tensor_parallel_size": 2}).items():
            flag, text = name.replace("_", "-"), json.dumps(value).strip('"')
            sys.argv.append(
                {"true": f"--{flag}", "false": f"--no-{flag}"}.get(text, f"--{flag}={text}")
            )
        importlib.import_module("vllm.entrypoints.launchers.api_server.entry").main()

    def post(path, **body):
        (answer := requests.post(f"{url}/{path}", json=body)).raise_for_status()
        return answer.json()

    def differing():
        greedy = {"temperature": 0, "max_tokens": 1, "detokenize": False}
        post("inference/v1/generate", token_ids=PROMPT, sampling_params=greedy)
        return post("collective_rpc", method="differences", args=[trainer.folder])["results"]

    (process := FORK.Process(target=serve)).start()
    try:
        while process.is_alive():
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{url}/health").raise_for_status()
                break
            time.sleep(0.2)
        client = HTTPVLLMWeightSyncClient(url)
        with pytest.raises(RuntimeError, match="no module or parameter named 'actor'"):
            connect(client, fp8comm.WeightSender(trainer.model, rename="actor.{}".format))
        backend = connect(client, fp8comm.WeightSender(trainer.model))
        for _ in range(2):
            trainer.step()
            assert "logits" in differing()[0]
            post("pause")
            backend.send_weights()
            post("resume")
            assert differing() == [[], []]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def lora(mode, size):
    """As many trainer ranks as workers, under FSDP."""
    os.environ["VLLM_RELOAD_MODE"] = mode
    store = tempfile.mktemp(dir=".")

    def on_rank(rank):
        trainer = Trainer("dense", has_lora=True)
        llm = None if rank else start(trainer.folder, tensor_parallel_size=size)
        if size > 1:
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
            trainer = Trainer("dense", has_lora=True, is_sharded=True)
        sender = fp8comm.WeightSender(trainer.model, merge_lora=True, max_bytes=1 << 17)
        backend = connect(llm and LLMWeightSyncClient(llm), sender, rank=rank)
        assert max(follow(llm, trainer, backend) or [1]) < 1.1
        for phase in ("transfer", "reload"):
            if llm:
                llm.collective_rpc("fail_once", args=(phase, size - 1))
            with pytest.raises((ValueError, RuntimeError, MemoryError), match="planted"):
                backend.send_weights()
            follow(None, trainer, backend, 1)
            assert not (llm and differences(llm, trainer))

    in_forks(*(functools.partial(on_rank, rank) for rank in range(size)))


def failures(mode):
    os.environ["VLLM_RELOAD_MODE"] = mode
    trainer = Trainer("dense")
    llm = start(trainer.folder, tensor_parallel_size=2)
    client, model = Engines(llm), trainer.model

    wrong = {
        "refuses the trainer's tensors": lambda name: f"actor.{name}",
        "do not fill.*qkv_proj.weight.k": lambda name: None if "k_proj.w" in name else name,
        "do not fill.*o_proj": lambda name: None if "o_proj" in name else name,
    }
    for cause, rename in wrong.items():
        with pytest.raises(RuntimeError, match=cause):
            connect(client, fp8comm.WeightSender(model, rename=rename))
    untied = {name: x.clone() for name, x in model.state_dict().items()}
    with pytest.raises(RuntimeError, match="vLLM ties them"):
        connect(client, fp8comm.WeightSender(untied))
    with pytest.raises(ValueError, match="scale_suffix"):
        connect(client, fp8comm.WeightSender(model, fmt="fp8_tile"))
    backend = connect(client, fp8comm.WeightSender(model, max_bytes=1 << 17))
    assert not differences(llm, trainer), "a dry run must leave the model as it was"
    follow(llm, trainer, backend, 2)

    # The engine stays on the old step, even if somebody finishes the update.
    llm.collective_rpc("fail_once", args=("transfer", 1))
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    with pytest.raises(ValueError, match="planted in the transfer"):
        backend.send_weights()
    with pytest.raises(RuntimeError, match="without a matching start"):
        llm.finish_weight_update()
    llm.start_weight_update()
    with pytest.raises(RuntimeError, match="no whole step"):
        llm.finish_weight_update()
    assert not differences(llm, trainer)
    follow(llm, trainer, backend, 2)

    # One worker has loaded the new step, and the other only a part.
    llm.collective_rpc("fail_once", args=("reload", 1))
    trainer.step()
    with pytest.raises(RuntimeError, match="planted in the reload"):
        backend.send_weights()
    assert llm.collective_rpc("refuses") == [True, True]
    backend.send_weights()
    assert not differences(llm, trainer)

    # Without a dry run, only the reload finds that a tensor is missing.
    lacking = fp8comm.WeightSender(model, rename=wrong["do not fill.*qkv_proj.weight.k"])
    with pytest.raises(RuntimeError, match=r"do not fill.*qkv_proj.weight.k"):
        connect(client, lacking, whole_mirror=True).send_weights()
    assert llm.collective_rpc("refuses") == [True, True]

    # A trainer died within an update, and another takes over.
    llm.start_weight_update()
    backend = connect(client, fp8comm.WeightSender(model), address=backend._venue.address)
    backend.send_weights()
    follow(llm, trainer, backend, 2)

    llm.collective_rpc("fail_once", args=("reload", 0))
    with pytest.raises(RuntimeError, match="planted in the reload"):
        backend.send_weights()
    with pytest.raises(RuntimeError, match="part-way between two steps"):
        generate(llm)


def joining(route):
    trainer = Trainer("experts")
    first, second, third = (
        start(trainer.folder, distributed_executor_backend="mp", load_format=kind)
        for kind in ("auto", "dummy", "auto")
    )
    client, options = Engines(first), {}
    if route == "folder":
        options = {"folder": fp8comm.WeightFolder("steps", full_every=3), "whole_mirror": True}
    trainer.model.bfloat16()
    backend = connect(client, None, ModuleSource(trainer.model), **options)
    follow(None, trainer, backend, 1)

    def send(*are_full):
        follow(None, trainer, backend, 1)
        for llm, is_full in zip(client.engines, are_full, strict=True):
            assert not differences(llm, trainer)
            assert route == "folder" or (llm.collective_rpc("dense_share")[0] > 1) == is_full

    first.collective_rpc("lose_weights")
    send(False)
    client.engines.append(second)
    send(False, True)
    first.llm_engine.engine_core.shutdown()
    client.engines[0] = third
    send(True, False)
    third.shutdown_weight_transfer_engine()
    send(True, False)
    del client.engines[0]
    send(False)
    if route == "folder":
        options["folder"].push(backend.sender, full=True)
        max(Path("steps").glob("*/0.fp8w")).write_bytes(b"damaged")
        with pytest.raises(RuntimeError, match=r"0\.fp8w"):
            backend.send_weights()
        send(True)


CASES = {
    "dense-1": lambda: training("dense", "layerwise", 1),
    "dense-2": lambda: training("dense", "direct", 2),
    "experts-1": lambda: training("experts", "direct", 1),
    "experts-2": lambda: training("experts", "layerwise", 2),
    "expert-parallel": lambda: training("experts", "direct", 2, 2, enable_expert_parallel=True),
    "llama": lambda: training("llama", "direct", 2, 2),
    "fp8-1": lambda: training("dense", "auto", 1, quantization="fp8"),
    "fp8-2": lambda: training("dense", "layerwise", 2, quantization="fp8"),
    "fp8-checkpoint": fp8_checkpoint,
    "prefix-cache": prefix_cache,
    "misfits": misfits,
    "unfilled": unfilled,
    "other-trainer": other_trainer,
    "server": server,
    "lora-1": lambda: lora("direct", 1),
    "lora-2": lambda: lora("layerwise", 2),
    "failures-direct": lambda: failures("direct"),
    "failures-layerwise": lambda: failures("layerwise"),
    "joining": lambda: joining("address"),
    "folder": lambda: joining("folder"),
}

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for module in "cpu_worker", "cpu.standalone_model_runner":
        importlib.import_module(f"vllm.v1.worker.{module}")
    assert vllm.LLM and get_quantization_config("fp8")  # Both import much on first use.
    gc.disable()  # In a fork, a collection copies the whole heap.
    gc.collect = lambda *args: 0
    for config in CONFIGS.values():  # Imports their classes.
        transformers.AutoModelForCausalLM.from_config(config)
    for case in sys.argv[1:] or CASES:
        print(f"\n=== {case}", flush=True)
        try:
            in_forks(CASES[case])
        except AssertionError:
            continue
        print(f"--- {case} passed; {sum(os.times()[:4]):.0f} core-seconds so far", flush=True)
