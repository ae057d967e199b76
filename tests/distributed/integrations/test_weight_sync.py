"""Trainers whose models are PEFT's or torchao's."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.pytorch_utils import Conv1D

import fp8comm
from tests.distributed.weight_sync.test_sharded import everyones, whole
from tests.unit.weight_sync.helpers import assert_same, copied, fp8_checkpoint, normal

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:::peft")]

EVERY_LAYER = {"target_modules": ["embed", "up", "flipped", "conv"], "modules_to_save": ["saved"]}
CONFIGS = {
    "layers": EVERY_LAYER,
    "experts": {"target_modules": [], "target_parameters": ["experts.w1", "experts.w2"]},
    "dora": {"target_modules": ["up"], "use_dora": True},
    "bias": {"target_modules": ["up"], "lora_bias": True, "use_rslora": True},
}


def adapted(device, dtype=torch.bfloat16, **config):
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(50, 24), "up": nn.Linear(24, 150), "flipped": Conv1D(20, 30)}
    layers |= {"conv": nn.Conv2d(4, 6, 1), "saved": nn.Linear(5, 6), "experts": nn.Module()}
    model = nn.Module()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.experts.w1, model.experts.w2 = (nn.Parameter(torch.randn(3, n, 16)) for n in (20, 16))
    config = peft.LoraConfig(r=3, lora_alpha=5, **config)
    return peft.get_peft_model(model.to(device, dtype), config)


@torch.no_grad()
def train(model, step):
    """The same change of all trainable weights, sharded or not."""
    for index, weight in enumerate(x for x in model.parameters() if x.requires_grad):
        change = normal(*weight.shape, seed=100 * step + index, dtype=weight.dtype) / 9
        if hasattr(weight, "device_mesh"):
            mesh = weight.device_mesh
            weight, change = weight.to_local(), change.chunk(mesh.size())[mesh.get_local_rank()]
        weight += change.to(weight.device)


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def step_of(sender, receiver):
    for message in everyones(sender.update()):
        receiver.apply(message)
    return receiver.state_dict()


def shard(model, device, size):
    mesh = init_device_mesh(device.type, (size,))
    for module in reversed(list(model.modules())):  # A unit has one dtype.
        if list(module.parameters(recurse=False)) and not isinstance(module, nn.ParameterDict):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_merged_weights_equal_pefts_own(kind, is_sharded, device, size, monkeypatch):
    monkeypatch.setattr("fp8comm.weight_sync.lora._BAND_ELEMENTS", 700)
    model, plain = adapted(device, **CONFIGS[kind]), adapted(device, **CONFIGS[kind])
    model = shard(model, device, size) if is_sharded else model
    sender = fp8comm.WeightSender(model, merge_lora=True, group=torch.distributed.group.WORLD)
    receiver = fp8comm.WeightReceiver(device=device)
    for step in range(2):
        train(model, step), train(plain, step)
        before = copied(whole(model.state_dict()))
        assert_same(step_of(sender, receiver), merged(plain))
        assert_same(whole(model.state_dict()), before)


def test_wide_kernels_and_transposed_experts_are_merged(device):
    model = nn.ModuleDict({"conv": nn.Conv2d(4, 6, 3), "experts": nn.Module()})
    model.experts.w, model.experts.is_transposed = nn.Parameter(torch.ones(3, 5, 7)), True
    config = peft.LoraConfig(r=2, target_modules=["conv"], target_parameters=["experts.w"])
    train(model := peft.get_peft_model(model.to(device), config), 0)
    sender, receiver = fp8comm.WeightSender(model, None, merge_lora=True), fp8comm.WeightReceiver()
    for message in sender.update():
        receiver.apply(message)
    # PEFT multiplies a kernel's factors by a convolution, which may round differently.
    torch.testing.assert_close(receiver.state_dict(), merged(model), check_device=False)


@pytest.mark.slow
def test_a_sharded_llama_is_merged_after_real_steps(device, size):
    def build():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=70,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
        base = transformers.LlamaForCausalLM(config).to(device)
        return peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear"))

    model, mesh = build(), init_device_mesh(device.type, (size,))
    fully_shard(model.base_model.model.model.layers[0], mesh=mesh), fully_shard(model, mesh=mesh)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 0.1), torch.arange(9)[None].to(device)
    sender, receiver = fp8comm.WeightSender(model, merge_lora=True), fp8comm.WeightReceiver()
    for _ in range(3):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        model(input_ids=tokens)  # This leaves the root's weights gathered.
        found, plain = step_of(sender, receiver), build()
        plain.load_state_dict(whole(model.state_dict()))
        assert_same(found, plain.merge_and_unload().bfloat16().state_dict())


def test_merged_shards_are_renamed_and_quantized(device, size):
    model, plain = (adapted(device, torch.float32, target_modules=["up"]) for _ in range(2))
    train(shard(model, device, size), 0), train(plain, 0)
    options = {"fmt": "fp8_tile", "scale_suffix": "_scale_inv", "reference_device": "cpu"}
    sender = fp8comm.WeightSender(model, merge_lora=True, rename={"up.weight": "w"}.get, **options)
    wanted = fp8_checkpoint({"w": merged(plain)["up.weight"].bfloat16()}, ["w"])
    assert_same(step_of(sender, fp8comm.WeightReceiver()), wanted)


def test_the_adapters_that_the_forward_pass_takes_are_sent(device):
    model, base = adapted(device, **EVERY_LAYER), adapted(device, **EVERY_LAYER)
    with base.disable_adapter():
        base = {"saved.weight": base.saved.weight, "up.weight": base.up.base_layer.weight}
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False))
    train(model, 0)
    sender = fp8comm.WeightSender(model, merge_lora=True, group=torch.distributed.group.WORLD)
    receiver = fp8comm.WeightReceiver(device=device)
    with model.disable_adapter():
        found = step_of(sender, receiver)
    assert_same({name: found[name] for name in base}, base)
    model.base_model.set_adapter(["default", "other"])
    assert_same(step_of(sender, receiver), wanted := merged(model))
    model.merge_adapter()
    assert_same(step_of(sender, receiver), wanted)


def test_an_adapter_unties_a_weight_and_may_not_change_during_a_step(device):
    model = nn.Sequential(nn.Embedding(90, 30), nn.Linear(30, 90, bias=False)).to(device)
    model[1].weight = weight = model[0].weight
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"]))
    train(model, 0)
    sender = fp8comm.WeightSender(model, None, merge_lora=True, max_bytes=8192)
    receiver = fp8comm.WeightReceiver()
    for message in sender.update():
        receiver.apply(message)
    head = weight + model.base_model.model[1].get_delta_weight("default")
    assert_same(receiver.state_dict(), {"0.weight": weight, "1.weight": head})
    messages = sender.update()
    train(model, 1)
    with pytest.raises(RuntimeError, match=r"1\.weight has changed"):
        list(messages)


def test_what_cannot_be_merged_is_refused(device):
    ia3 = peft.IA3Config(target_modules=["0"], feedforward_modules=[])
    quantized = adapted(device, target_modules=["up"])
    quantized.up.base_layer.weight = nn.Parameter(
        fp8comm.QuantizedTensor(fp8comm.quantize(quantized.up.base_layer.weight, "mxfp8")), False
    )
    for model, cause in (
        (quantized, "merged into the quantized"),
        (nn.Linear(2, 2), "none of PEFT's LoRA layers"),
        (peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), ia3), r"cannot merge .*ia3"),
        (adapted(device, target_modules=["embed"], use_dora=True), "DoraEmbeddingVariant"),
    ):
        with pytest.raises(ValueError, match=cause):
            fp8comm.WeightSender(model, merge_lora=True)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_torchaos_float8_trainer_sends_its_master_weights(is_sharded, device, size):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(32, 64, device=device))
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(copy.deepcopy(plain), config=config)
    assert "Float8" in type(model[0].weight).__name__
    model = shard(model, device, size) if is_sharded else model
    sender = fp8comm.WeightSender(model, group=torch.distributed.group.WORLD)
    receiver = fp8comm.WeightReceiver()
    for step in range(2):
        train(model, step), train(plain, step)
        assert_same(step_of(sender, receiver), copy.deepcopy(plain).bfloat16().state_dict())
