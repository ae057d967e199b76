"""The table, the counters, suspension and removal, and what a step costs."""

import collections
import copy
import functools
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

import fp8comm
from fp8comm.exchange import Send
from fp8comm.kernels import native
from fp8comm.runtime import communicator
from fp8comm.transport import ROOM_BYTES, PeerTransport, Tag, Transport
from fp8comm.transport.stamps import STAMP_BYTES
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.fsdp.models import Language

pytestmark = pytest.mark.ranks(2)
WRAPS = pytest.mark.parametrize("wrap", ["fsdp", "ddp"])


@pytest.fixture
def tapped(monkeypatch):
    """The sizes of what this rank hands to torch.distributed or to peer memory, less stamps."""
    sizes = []

    def tap(owner, name, measure):
        stock = getattr(owner, name)

        def call(*args, **kwargs):
            if (nbytes := measure(*args)) is not None:
                sizes.append(nbytes)
            return stock(*args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    def to_peers(step, run):
        if isinstance(run.transport, PeerTransport) and step.transfer.remote_offsets is not None:
            sizes.append(sum(span.nbytes for span in step.transfer.sends[step.chunk]))
        send(step, run)

    def on_socket(group, tensors, peer, tag):
        nbytes = tensors[0].nbytes
        if communicator(group).prefers_collectives:  # A batch's stamps are messages of their own.
            return None if nbytes == STAMP_BYTES else nbytes
        return nbytes - STAMP_BYTES * (tag in list(Tag))

    def in_all_to_all(out, outgoing, received, sent):
        return outgoing.nbytes - ROOM_BYTES * (len(sent) - 1)

    send = Send.run
    monkeypatch.setattr(Send, "run", to_peers)
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    rooms = ROOM_BYTES * (dist.get_world_size() - 1)
    tap(dist.ProcessGroup, "send", on_socket)
    tap(dist, gather, lambda out, mine: out.nbytes - mine.nbytes - rooms)
    tap(dist, "all_to_all_single", in_all_to_all)
    return sizes


def stock(wrap, device):
    return (models.shard if wrap == "fsdp" else models.replicate)(models.seeded(Language), device)


@WRAPS
@pytest.mark.ranks(3, 4)
def test_the_bytes_handed_to_torch_are_those_of_the_table(wrap, size, device, group, tapped):
    wrapping = {"group": group} | ({"reshard_after_forward": False} if wrap == "fsdp" else {})
    per_node = 2 if size == 4 else None
    model, hooks = models.hooked(
        wrap, Language(), device, wrapping, grads="nvfp4", ranks_per_node=per_node
    )
    # Mapping a window and connecting a subgroup send bytes too, so have that done first.
    x = torch.ones(1 << 18, device=device)
    fp8comm.all_reduce(x, "exact", group=group)
    fp8comm.all_reduce(x, "exact", ranks_per_node=per_node, group=group)
    tapped.clear()
    models.loss_of(model, device).backward()
    assert sum(tapped) == sum(row.bytes_sent for row in hooks.rows()) == hooks.counters.bytes_sent
    assert sum(row.plain_bytes for row in hooks.rows()) == hooks.counters.plain_bytes
    assert (hooks.counters.bytes_between_nodes > 0) == (size == 4)


def test_the_table_prints_formats_and_bytes(device):
    policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    model = models.Probe(weight=(64, 1024), bias=(64,))
    _, hooks = models.hooked("fsdp", model, device, policy, grads="mxfp4", error_feedback=True)
    assert str(hooks).splitlines() == [
        "parameter  weights     before      after  grads       before      after    residual",
        "---------  -------  ---------  ---------  -------  ---------  ---------  ----------",
        "weight     mxfp8    64.00 KiB  33.00 KiB  mxfp4    64.00 KiB  17.00 KiB  256.00 KiB",
        "bias       exact         64 B       64 B  exact         64 B       64 B       256 B",
        "total      (0.52×)  64.06 KiB  33.06 KiB  (0.27×)  64.06 KiB  17.06 KiB  256.25 KiB",
    ]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("group", ["nccl_style"], indirect=True)
def test_a_unit_costs_the_same_calls_however_many_parameters(
    size, device, group, tapped, monkeypatch
):
    launches = collections.Counter()

    def counted(name, kernel, *args):
        launches[name] += 1
        kernel(*args)

    for name in ("amax", "pack", "unpack", "reduce"):
        monkeypatch.setattr(native, name, functools.partial(counted, name, getattr(native, name)))
    for count in (1, 20):
        shapes = {f"w{i}": (8 + i, 64) for i in range(count)} | {
            f"b{i}": (9,) for i in range(count)
        }
        model, _ = models.hooked(
            "fsdp", models.Probe(**shapes), device, {"group": group}, ranks_per_node=2
        )
        tapped.clear()
        launches.clear()
        model({name: torch.ones(shape, device=device) for name, shape in shapes.items()}).backward()
        across_nodes = size > 2
        assert len(tapped) == 2 + across_nodes
        # In each phase, one for the quantized parameters and one for the exact ones. A node's
        # sum adds one copy of what is sent, and one sum of what arrives.
        assert launches == {"pack": 4 + across_nodes, "unpack": 2, "reduce": 2 + across_nodes}


def test_buffers_do_not_grow_with_depth(device, monkeypatch):
    asked, stock = [], Transport.allocate

    def allocate(self, nbytes):
        asked.append(nbytes)
        return stock(self, nbytes)

    monkeypatch.setattr(Transport, "allocate", allocate)
    largest = []
    for depth in (1, 6):
        asked.clear()
        wrapping = {"group": dist.new_group()}  # On gloo, a group keeps its largest buffer.
        model, _ = models.hooked("fsdp", Language(depth=depth), device, wrapping)
        models.backward(model, device)
        largest.append(max(asked))
    assert largest[0] == largest[1]


@pytest.mark.unchecked
def test_a_prefetch_does_not_wait_for_the_peer(rank, device):
    model, _ = models.hooked("fsdp", models.seeded(Language), device)
    expected = models.loss_of(model, device)
    model.reshard()
    # Rank 1 joins the gather only after rank 0 has come back from starting it.
    if rank == 1:
        dist.recv(torch.zeros(1), src=0)
    pending = model.unshard(async_op=True)
    if rank == 0:
        dist.send(torch.zeros(1), dst=1)
    pending.wait()
    assert models.loss_of(model, device) == expected


@WRAPS
def test_suspended_hooks_are_stock_and_then_carry_on(wrap, device):
    options = {"error_feedback": True, "grads": "nvfp4"}
    results = []
    for pauses in (False, True):
        rounding = fp8comm.StochasticRounding(3)
        model, hooks = models.hooked(
            wrap, models.seeded(Language), device, rounding=rounding, **options
        )
        models.backward(model, device)
        if pauses:
            with torch.no_grad():
                models.loss_of(model, device)  # This leaves FSDP's root unsharded.
            calls, expected = hooks.counters.calls, models.backward(stock(wrap, device), device)
            with hooks.suspended():
                with hooks.suspended():
                    pass
                models.assert_same(models.backward(model, device), expected)
                with torch.no_grad():
                    models.loss_of(model, device)
            assert hooks.counters.calls == calls
        results.append(models.backward(model, device, step=1))
    models.assert_same(*results)


def test_suspension_reaches_other_threads_and_ends_with_an_exception(device):
    _, hooks = models.hooked("fsdp", Language(), device)
    seen = []
    with pytest.raises(KeyError), hooks.suspended():
        thread = threading.Thread(target=lambda: seen.append(hooks.active))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [False]
    assert hooks.active


def test_suspending_within_a_forward_pass_keeps_the_weights_in_use(device):
    wrapping = {"reshard_after_forward": True}
    model, hooks = models.hooked("fsdp", models.seeded(Language), device, wrapping)
    expected = models.backward(model, device)

    def pause(module, inputs):
        with hooks.suspended():
            pass

    model.blocks[0].fc2.register_forward_pre_hook(pause)
    models.assert_same(models.backward(model, device), expected)


def test_a_rank_that_has_run_out_of_input_shadows_ddps_reductions(rank, device):
    model, _ = models.hooked("ddp", models.Probe(a=(8, 64)), device)
    with model.join():
        for _ in range(1 + 2 * rank):
            found = models.probe(model, {"a": torch.ones(8, 64)}, device)
    models.assert_same(found["a"], torch.full((8, 64), 0.5 if rank else 1.0))


@WRAPS
def test_remove_restores_stock_and_allows_another_registration(wrap, device):
    model, hooks = models.hooked(wrap, models.seeded(Language), device)
    quantized = models.backward(model, device)
    hooks.remove()
    with fp8comm.count() as counted:
        expected = models.backward(stock(wrap, device), device)
        models.assert_same(models.backward(model, device), expected)
    assert counted.calls == 0
    getattr(fp8comm, f"register_{wrap}")(model)
    hooks.remove()  # A second time, which must not touch its successor.
    models.assert_same(models.backward(model, device), quantized)


def test_the_last_removal_unwraps_torch(device, monkeypatch):
    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", _fsdp_collectives.foreach_reduce)
    monkeypatch.setattr(fp8comm._torch_private.fsdp.FSDPUnit, "_listening", 0)
    (_, first), (model, second) = (models.hooked("fsdp", Language(), device) for _ in range(2))
    first.remove()
    models.backward(model, device)
    second.remove()
    assert _fsdp_param_group.foreach_reduce is _fsdp_collectives.foreach_reduce


def test_a_copy_of_a_ddp_model_is_stock_until_registered(device):
    model, _ = models.hooked("ddp", models.seeded(Language), device)
    twin = copy.deepcopy(model)
    expected = models.backward(stock("ddp", device), device)
    models.assert_same(models.backward(twin, device), expected)
    fp8comm.register_ddp(twin)
    models.assert_same(models.backward(twin, device), models.backward(model, device))


def test_evaluation_works_in_inference_mode(device):
    wrapping = {"reshard_after_forward": True}
    model, _ = models.hooked("fsdp", models.seeded(Language), device, wrapping)
    expected = models.loss_of(model, device)
    expected.backward()
    with torch.inference_mode():
        assert models.loss_of(model, device) == expected
