"""The hooks' state goes with the checkpoint that a framework really writes, and with no other."""

import copy
import gc
import re
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8comm
from tests.distributed.parallel.fsdp.models import assert_same

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:fp8comm. on rank")]
RELEASED = Path(__file__).parent / "samples/without_digests"
FILES = ["rank_0_of_2.pt", "rank_1_of_2.pt"]


@pytest.fixture
def tiny():
    # Other world sizes should not pay for importing the frameworks.
    import tests.distributed.integrations.tiny as tiny

    return tiny


def on_rank_0(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def names(folder):
    dist.barrier()
    found = sorted(path.name for path in folder.iterdir())
    dist.barrier()
    return found


def released_residual():
    (state,) = torch.load(RELEASED / FILES[dist.get_rank()]).values()
    return state["residuals"]["layer.weight"]["values"]


def replace_by_released(folder, place):
    shutil.rmtree(folder)
    shutil.copytree(RELEASED, place)


def registered(tiny, device, *seeds, only=slice(None)):
    accelerator, pairs = tiny.accelerator_with(device, *seeds)
    register = tiny.for_accelerate.register
    hooks = [register(accelerator, model, error_feedback=True) for model, _ in pairs[only]]
    return accelerator, pairs, hooks


def test_accelerate_keeps_two_models_apart(tiny, device, shared_path):
    accelerator, pairs, hooks = registered(tiny, device, 0, 1)
    tiny.step(accelerator, *pairs[0])
    tiny.step(accelerator, *pairs[1])
    accelerator.save_state(shared_path)
    accelerator.log({})
    if dist.get_rank() == 0:
        (logged,) = accelerator.trackers[0].logs
        assert logged["fp8comm/worst_grads_error"] != logged["fp8comm_1/worst_grads_error"]
    expected = list(map(tiny.residual, hooks))
    assert not torch.equal(*expected)
    dist.barrier()
    accelerator, _, hooks = registered(tiny, device, 2, 3, only=slice(None, None, -1))
    accelerator.load_state(shared_path)
    assert_same(list(map(tiny.residual, reversed(hooks))), expected)


def test_free_memory_lets_go_of_the_model_and_of_its_place(tiny, device, shared_path):
    accelerator, pairs, hooks = registered(tiny, device, 0)
    tiny.step(accelerator, *pairs[0])
    weight = weakref.ref(next(pairs[0][0].parameters()))
    del pairs, hooks
    accelerator.free_memory()
    gc.collect()
    assert weight() is None
    tiny.for_accelerate.register(
        accelerator, accelerator.prepare(tiny.Model()), error_feedback=True
    )
    accelerator.save_state(shared_path)
    assert [name for name in names(shared_path) if "fp8comm" in name] == ["fp8comm"]


def test_accelerate_ignores_the_state_of_an_overwritten_checkpoint(tiny, device, shared_path):
    accelerator, [pair], [hooks] = registered(tiny, device, 0)
    for _ in range(2):
        tiny.step(accelerator, *pair)
        accelerator.save_state(shared_path)
        hooks.remove()
    dist.barrier()
    accelerator, _, [hooks] = registered(tiny, device, 0)
    with pytest.warns(UserWarning, match="left from another checkpoint"):
        accelerator.load_state(shared_path)
    assert not tiny.residual(hooks).any()


def test_accelerate_gives_a_released_state_to_the_model_that_wrote_it(tiny, device, shared_path):
    """All models under DDP wrote to the first folder, so it has the last one's state."""
    accelerator, _ = tiny.accelerator_with(device, 0, 1)
    accelerator.save_state(shared_path)
    on_rank_0(shutil.copytree, RELEASED, shared_path / "fp8comm")
    for only in (slice(0, 1), slice(1, 2)):
        accelerator, _, [hooks] = registered(tiny, device, 0, 1, only=only)
        accelerator.load_state(shared_path)
        assert_same(tiny.residual(hooks), released_residual())
    accelerator, _, [first, last] = registered(tiny, device, 0, 1)
    with pytest.warns(UserWarning, match="the checkpoint has no state"):
        accelerator.load_state(shared_path)
    assert_same(tiny.residual(last), released_residual())
    assert not tiny.residual(first).any()


def test_a_requeued_lightning_job_finds_its_checkpoint(tiny, device, shared_path):
    trainer, _ = tiny.fit(device, shared_path)
    for _ in range(2):  # As Lightning does on Slurm's signal.
        trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(shared_path))
    assert names(shared_path) == ["fp8comm_states", "hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt"]
    trainer, resumed = tiny.fit(device, shared_path, resume="hpc", steps=4)
    _, whole = tiny.fit(device, shared_path, steps=4)
    assert_same(tiny.residual(resumed.hooks), tiny.residual(whole.hooks))


def test_only_rank_0s_path_counts(tiny, device, shared_path, rank):
    tiny.fit(device, shared_path)[0].save_checkpoint(shared_path / f"{rank}.ckpt")
    assert names(shared_path / "fp8comm_states/0.ckpt.fp8comm") == FILES


@pytest.mark.parametrize("scheme", ["vault", "memory"], ids=["unknown to fsspec", "known"])
def test_a_plugin_that_owns_the_scheme_keeps_the_state(scheme, tiny, device, shared_path):
    class Vault(tiny.lightning.pytorch.plugins.CheckpointIO):
        def file(self, path):
            return shared_path / re.sub(r"\W", "_", path)

        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, self.file(path))

        def load_checkpoint(self, path, **options):
            return torch.load(self.file(path), weights_only=False)

        def remove_checkpoint(self, path):
            self.file(path).unlink()

    path = f"{scheme}://run/a.ckpt"
    tiny.fit(device, shared_path, plugins=[Vault()])[0].save_checkpoint(path)
    assert len(names(shared_path)) == 3
    trainer, resumed = tiny.fit(device, shared_path, resume=path, steps=4, plugins=[Vault()])
    _, whole = tiny.fit(device, shared_path, steps=4)
    assert_same(tiny.residual(resumed.hooks), tiny.residual(whole.hooks))
    trainer.strategy.remove_checkpoint(path)
    assert names(shared_path) == []


def test_lightning_ignores_the_state_of_an_overwritten_checkpoint(tiny, device, shared_path):
    path = shared_path / "last.ckpt"
    tiny.fit(device, shared_path)[0].save_checkpoint(path)
    tiny.fit(device, shared_path, seed=1, quantized=False)[0].save_checkpoint(path)
    with pytest.warns(UserWarning, match="left from another checkpoint"):
        _, resumed = tiny.fit(device, shared_path, resume=path, steps=3)
    on_rank_0(shutil.rmtree, shared_path / "fp8comm_states")
    with pytest.warns(UserWarning, match="the checkpoint has no state"):
        _, without = tiny.fit(device, shared_path, resume=path, steps=3)
    assert_same(tiny.residual(resumed.hooks), tiny.residual(without.hooks))


def test_hooks_that_keep_nothing_write_nothing(tiny, device, shared_path):
    path = shared_path / "a.ckpt"
    options = {"grads": "int8_cubic", "error_feedback": False}  # A measured choice would be kept.
    tiny.fit(device, shared_path, **options)[0].save_checkpoint(path)
    assert names(shared_path) == ["a.ckpt"]
    assert tiny.fit(device, shared_path, path, steps=3, **options)[0].global_step == 3


@pytest.fixture
def loaded(tiny, monkeypatch):
    """The residuals of hooks, each time that they have loaded a state."""
    found, load = [], fp8comm.Hooks.load_state_dict

    def spy(hooks, state):
        load(hooks, state)
        found.append(tiny.residual(hooks))

    monkeypatch.setattr(fp8comm.Hooks, "load_state_dict", spy)
    return found


@pytest.mark.parametrize("place", ["", "fp8comm_states"], ids=["as saved", "moved"])
def test_lightning_loads_a_released_state_and_replaces_it(place, tiny, loaded, device, shared_path):
    path = shared_path / "a.ckpt"
    tiny.fit(device, shared_path, quantized=False)[0].save_checkpoint(path)
    on_rank_0(shutil.copytree, RELEASED, shared_path / place / "a.ckpt.fp8comm")
    trainer, _ = tiny.fit(device, shared_path, resume=path, steps=3)
    assert_same(loaded, [released_residual()])
    trainer.save_checkpoint(path)
    assert names(shared_path) == ["a.ckpt", "fp8comm_states"]


def test_trainer_loads_a_released_state(tiny, loaded, device, shared_path):
    tiny.trainer(device, shared_path, max_steps=1)[0].train()
    state = shared_path / "checkpoint-1/fp8comm"
    on_rank_0(replace_by_released, state, state)
    tiny.trainer(device, shared_path, max_steps=2)[0].train(resume_from_checkpoint=True)
    assert_same(loaded, [released_residual()])


def test_a_checkpoint_on_preemption_has_the_state(tiny, device, shared_path):
    options = {"save_strategy": "no", "enable_jit_checkpoint": True}

    class Preempt(tiny.transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            callbacks = first.callback_handler.callbacks
            (manager,) = filter(None, (getattr(one, "jit_manager", None) for one in callbacks))
            manager.is_checkpoint_requested = state.global_step == 1

    first, _ = tiny.trainer(device, shared_path, callbacks=[Preempt()], **options)
    first.train()
    assert names(shared_path / "checkpoint-2/fp8comm") == FILES
    resumed, _ = tiny.trainer(device, shared_path, **options)
    resumed.train(resume_from_checkpoint=True)
    whole, _ = tiny.trainer(device, shared_path, **options)
    whole.train()
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_a_checkpoint_that_a_subclass_skips_gets_no_folder(tiny, device, shared_path):
    class Sparing(tiny.transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            if self.state.global_step == 2:
                super()._save_checkpoint(model, trial)

    whole, _ = tiny.trainer(device, shared_path, Sparing)
    whole.train()
    assert names(shared_path) == ["checkpoint-2"]
    resumed, _ = tiny.trainer(device, shared_path, Sparing)
    resumed.train(resume_from_checkpoint=True)
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_a_first_step_with_nothing_to_lose_is_not_logged_as_no_error(tiny, device, shared_path):
    class Lora(tiny.Model):
        """The only quantized gradient is zero until the other factor has left zero."""

        def __init__(self):
            super().__init__()
            self.up = nn.Parameter(torch.zeros(8))

        def forward(self, x):
            return {"loss": (self.layer(x) * self.up - 1).square().mean()}

    trainer, _ = tiny.trainer(device, shared_path, model=Lora(), save_strategy="no")
    trainer.train()
    errors = [entry.get("fp8comm/worst_grads_error") for entry in trainer.state.log_history[:4]]
    assert errors == [None, pytest.approx(0.01, abs=0.008), None, None]


@pytest.mark.parametrize(
    ("wrapper", "advice"),
    [
        ("FSDP1", r'uses FSDP1; .*fsdp_config=\{"version": 2\}'),
        (
            "DeepSpeed",
            r"uses DeepSpeed\. .*fsdp_config.* fp8comm\.integrations\.deepspeed\.register",
        ),
    ],
)
def test_trainer_says_what_to_use_in_place_of(wrapper, advice, tiny, device, shared_path):
    class DeepSpeedEngine(nn.Sequential):
        """DeepSpeed itself is too heavy to import here."""

    class Wrapping(tiny.transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            model = copy.deepcopy(trainer.model)
            trainer.model_wrapped = (
                torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=device)
                if wrapper == "FSDP1"
                else DeepSpeedEngine(model)
            )

    trainer, _ = tiny.trainer(device, shared_path, callbacks=[Wrapping()])
    with pytest.raises(TypeError, match=advice):
        trainer.train()


def test_one_rank_may_load_ddp_alone_and_the_choice_returns_with_training(
    tiny, device, shared_path
):
    accelerator, (pair,) = tiny.accelerator_with(device, 0)
    hooks = tiny.for_accelerate.register(accelerator, pair[0])
    accelerator.save_state(shared_path)
    with mock.patch.object(hooks, "load_state_dict", wraps=hooks.load_state_dict) as load:
        on_rank_0(accelerator.load_state, shared_path)
        accelerator.load_state(shared_path)
        for _ in range(2):
            tiny.step(accelerator, *pair)
    assert load.call_count == 1
