"""A small Llama under DeepSpeed, on two ranks."""

import copy
import functools
import sys
import types
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.zero import partition_parameters
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, zero_to_fp32

from fp8comm.integrations.deepspeed import register
from tests.frameworks import jobs
from tests.frameworks.jobs import SAVED_AT, STEPS, error_of, report

ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 1000}
ZERO_3["stage3_gather_16bit_weights_on_model_save"] = True
CASES = {
    "ZeRO-1": {"stage": 1},
    "ZeRO-2": {"stage": 2},
    # As in a large model, each pass gathers all weights.
    "ZeRO-3": ZERO_3 | {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 200_000},
}
LLAMA = transformers.LlamaConfig(
    vocab_size=jobs.VOCABULARY,
    hidden_size=256,
    intermediate_size=384,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)


def initialize(zero, model=None, trains=True, **settings):
    torch.manual_seed(0)
    model = model or transformers.LlamaForCausalLM(LLAMA)
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, **settings}
    config["zero_optimization"] = {"reduce_bucket_size": 500_000, **zero}
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    optimizer = torch.optim.AdamW(groups, lr=3e-4) if trains else None
    return deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(config))[0]


def forward(engine, step=0):
    tokens = jobs.tokens(step, dist.get_rank())
    return engine(input_ids=tokens, labels=tokens).loss


def train(engine, step=0):
    engine.backward(loss := forward(engine, step))
    engine.step()
    return jobs.mean(loss)


def masters(engine):
    return {name: safe_get_full_fp32_param(p) for name, p in engine.module.named_parameters()}


def differing(found, expected):
    assert found.keys() == expected.keys()
    return [name for name in found if not found[name].equal(expected[name].to(found[name].dtype))]


def gathered(engine):
    with deepspeed.zero.GatheredParameters(engine.module.parameters(), modifier_rank=0):
        return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


def ring_bytes(engine):
    """What two ranks would send on a ring, for the gathers and the sums of a stock step."""
    backend, spies = deepspeed.comm.comm.cdb, {}
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"):
        spies[name] = mock.Mock(wraps=getattr(backend, name))
    with mock.patch.multiple(backend, **spies):
        train(engine)
    gathers, scatters, reductions = (
        sum(
            max(x.nbytes for x in (*call.args, *call.kwargs.values()) if torch.is_tensor(x))
            for call in spy.call_args_list
        )
        for spy in spies.values()
    )
    return gathers, scatters + 2 * reductions


def compare(name, folder):
    stage, engine = CASES[name]["stage"], initialize(CASES[name])
    stock = [train(engine, step) for step in range(STEPS)]
    gathers, sums = ring_bytes(engine)
    formats = {"grads": "int8_cubic"} | ({"weights": "int8_cubic"} if stage == 3 else {})
    hooks = register(engine := initialize(CASES[name]), **formats)
    losses = [train(engine, step) for step in range(SAVED_AT)]
    engine.save_checkpoint(folder / name, "saved")
    saved = masters(engine)
    losses += [train(engine, step) for step in range(SAVED_AT, STEPS)]
    register(again := initialize(CASES[name]), **formats)
    again.load_checkpoint(folder / name, "saved")
    wrong = differing(masters(again), saved) + differing(gathered(again), saved)
    resumed = [train(again, step) for step in range(SAVED_AT, STEPS)]
    wrong += differing(gathered(engine), masters(engine))

    sent = jobs.interface_bytes(functools.partial(train, engine))
    ratio = sent / (gathers + sums) if stage == 3 else (sent - gathers) / sums
    hooks.remove()
    calls = hooks.counters.calls
    train(engine)
    assert hooks.counters.calls == calls
    report(name, stock=stock, losses=losses, resumed=resumed, ratio=ratio, wrong=wrong)


def exactness(name, folder, **zero):
    """After a forward pass, ZeRO-3 keeps the gathered weights for a backward pass."""
    engine = initialize(ZERO_3 | {"stage3_prefetch_bucket_size": 0} | zero)
    hooks = register(engine, weights="int8_cubic", grads="int8_cubic")
    for step in range(3):
        train(engine, step)
    expected, wrong, held = masters(engine), {}, []
    parameters = dict(engine.module.named_parameters())

    def evaluate(has_gradients=True):
        with torch.set_grad_enabled(has_gradients):
            forward(engine)
        kept = {name: p for name, p in parameters.items() if p.numel()}
        held.append(differing(kept, {name: expected[name] for name in kept}))

    evaluate(has_gradients=False)
    # As DeepSpeed-Chat exports: it gathers only what is not there.
    absent = partition_parameters.ZeroParamStatus.NOT_AVAILABLE
    with deepspeed.zero.GatheredParameters(p for p in parameters.values() if p.ds_status == absent):
        wrong["export"] = differing(parameters, expected)
    evaluate()
    wrong["GatheredParameters"] = differing(gathered(engine), expected)
    evaluate()
    engine.save_16bit_model(folder / name)
    dist.barrier()
    wrong["16-bit model"] = differing(torch.load(folder / name / "pytorch_model.bin"), expected)
    evaluate()
    engine.save_checkpoint(folder / name, "saved")
    merged = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder / name)
    wrong["checkpoint"] = differing(merged, expected)
    evaluate()
    hooks.remove()
    wrong["after remove"] = differing(gathered(engine), expected)
    report(name, wrong=wrong, lossy=held[1])


def neighbours():
    """The weights that a prefetch decodes, where partitions are padded and end within a block."""
    torch.use_deterministic_algorithms(True)  # This fills uninitialized memory with NaN.
    engine = initialize(ZERO_3, odd_sizes())
    torch.use_deterministic_algorithms(False)
    register(engine, weights="int8_cubic", grads=None)
    weights = [layer.weight for layer in engine.module]

    def fetch(params):
        params[0].all_gather_coalesced(params).wait()
        values = torch.cat([p.detach().float().flatten() for p in params])
        params[0].partition(params)
        return values

    together, alone = fetch(weights), torch.cat([fetch([p]) for p in weights])
    exact = torch.cat([safe_get_full_fp32_param(p).flatten() for p in weights])
    error = ((together - exact).norm() / exact.norm()).item()
    report("neighbours", are_equal=together.equal(alone), error=error)


def one_step(name, zero, make_model, **settings):
    """The relative error of a step's gradients, and the links that quantized them."""
    steps = []
    for fmt in None, "int8_cubic":
        torch.manual_seed(0)
        engine = initialize(zero, make_model(), **settings)
        hooks = register(engine, weights=None, grads=fmt)
        x = torch.randn(64, 255, generator=torch.Generator().manual_seed(dist.get_rank()))
        # This fills uninitialized memory with NaN.
        torch.use_deterministic_algorithms(True)
        y = engine(x.bfloat16())
        engine.backward((y[0] if isinstance(y, tuple) else y).float().square().mean())
        torch.use_deterministic_algorithms(False)
        full = safe_get_full_grad if zero["stage"] else lambda p: p.grad
        steps.append(torch.cat([full(p).flatten().float() for p in engine.module.parameters()]))
    error = ((steps[1] - steps[0]).norm() / steps[0].norm()).item()
    report(name, error=error, links=sum(row.bytes_sent > 0 for row in hooks.rows()))


def odd_sizes():
    return torch.nn.Sequential(torch.nn.Linear(255, 301), torch.nn.Linear(301, 255))


def experts():
    return torch.nn.Sequential(odd_sizes(), MoE(255, odd_sizes(), 2, use_rts=False))


def trial():
    model = torch.nn.Linear(8, 8)
    two_groups = torch.optim.AdamW([{"params": [x]} for x in model.parameters()])
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    config["zero_optimization"]["reduce_bucket_size"] = 1000
    engine = deepspeed.initialize(model=model, optimizer=two_groups, config=config)[0]
    running, steps = register(engine, grads="int8_cubic").trial(engine.optimizer, 24), 0
    while running.is_running and steps < 30:
        engine.backward(engine(torch.ones(1, 8)).sum())
        engine.step()
        steps += 1
    report("trial", steps=steps)


def afterwards():
    """Losses that must be stock's again, once the hooks are off."""

    def loss(engine):
        with torch.no_grad():
            return forward(engine).item()

    stock, lossy = loss(initialize(ZERO_3)), {"weights": "int8_cubic", "grads": None}
    register(engine := initialize(ZERO_3), **lossy)
    is_stock = {"quantized": forward(engine).item() == stock}
    engine.destroy()
    is_stock["destroyed"] = loss(engine := initialize(ZERO_3, engine.module)) == stock

    earlier = register(engine, **lossy)
    register(initialize(ZERO_3, engine.module), weights=None, grads=None)
    is_stock["replaced"] = not earlier.active

    train(twin := initialize(ZERO_3))
    train(engine := initialize(ZERO_3 | {"zero_hpz_partition_size": 2}))
    hooks, stock = register(engine, **lossy), loss(twin)
    is_stock["hpZ, quantized"] = loss(engine) == stock
    with hooks.suspended():
        is_stock["hpZ, suspended"] = loss(engine) == stock
    report("afterwards", **is_stock)


def default_and_mistakes():
    with jobs.winning("weights"):
        hooks = register(engine := initialize(ZERO_3))
    train(engine)
    rows = [(row.side, row.format and row.format.name, row.bytes_sent) for row in hooks.rows()]
    report("auto", text=str(hooks), rows=rows)

    frozen = register(reference := initialize(ZERO_3, trains=False), weights="int8_cubic")
    with torch.no_grad():
        forward(reference)
    report("no optimizer", sides=[row.side for row in frozen.rows() if row.bytes_sent])

    errors = {"twice": error_of(lambda: register(engine))}
    errors["module"] = error_of(lambda: register(engine.module))
    hooks.remove()
    with mock.patch.dict(vars(partition_parameters)):
        del partition_parameters.MultipleAllGatherHandles
        errors["old"] = error_of(lambda: register(engine))
    with mock.patch.object(
        engine, "mpu", types.SimpleNamespace(get_model_parallel_world_size=lambda: 2)
    ):
        errors["tensor parallel"] = error_of(lambda: register(engine))
    with (
        mock.patch.object(engine, "mpu", parallel_state_sp),
        mock.patch.object(parallel_state_sp, "get_model_parallel_world_size", lambda: 2),
    ):
        errors["Ulysses"] = error_of(lambda: register(engine, weights=None, grads="int8_cubic"))
    engine = initialize({"stage": 2, "use_multi_rank_bucket_allreduce": False}, odd_sizes())
    errors["weights"] = error_of(lambda: register(engine, weights="mxfp8"))
    errors["reduce"] = error_of(lambda: register(engine))
    report("mistakes", **errors)


if __name__ == "__main__":
    # Otherwise it compiles a kernel for inference, which takes a minute. As an attribute,
    # `deepspeed.comm.torch` is torch itself.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    home = Path(sys.argv[1])
    default_and_mistakes()
    trial()
    one_step("odd sizes", ZERO_3, odd_sizes)
    one_step("all-reduce under ZeRO-3", ZERO_3 | {"reduce_scatter": False}, odd_sizes)
    one_step("no ZeRO", {"stage": 0}, odd_sizes)
    one_step("float32 sums", {"stage": 1}, odd_sizes, data_types={"grad_accum_dtype": "fp32"})
    one_step("experts", {"stage": 2}, experts)
    neighbours()
    exactness("gathers", home)
    exactness("gathers by sums", home, stage3_use_all_reduce_for_fetch_params=True)
    for case in CASES:
        compare(case, home)
    afterwards()  # Last, since hpZ applies to all later engines.
    dist.destroy_process_group()
