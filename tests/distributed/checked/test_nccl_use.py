"""What the library asks of NCCL: which peers, on which device, and in whose memory."""

import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import fp8comm
from fp8comm import _streams
from fp8comm.runtime import Communicator, communicator
from fp8comm.transport.stamps import STAMP_BYTES
from tests.cuda import checker
from tests.distributed import oracle
from tests.distributed.checked.helpers import finds, values
from tests.distributed.parallel.fsdp import models
from tests.distributed.parallel.tp import models as tp_models

pytestmark = pytest.mark.ranks(2, 3)

CPU, THIRD_GPU = torch.device("cpu"), torch.device("cuda", 3)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_cycle_of_send_and_recv_hangs(async_op, rank, size, fresh_group):
    with finds("hang"):
        fp8comm.send(values(), (rank + 1) % size, "mxfp8", group=fresh_group, async_op=async_op)
        fp8comm.recv((rank - 1) % size, group=fresh_group)


def test_a_ring_of_send_recv_arrives_in_batches_with_its_neighbours(rank, size, fresh_group):
    after, before = (rank + 1) % size, (rank - 1) % size
    with checker.operations() as seen:
        found = fp8comm.send_recv(values(), after, before, "mxfp8", group=fresh_group)
    sent = oracle.values(before, found.shape, torch.float32)
    oracle.assert_same_storage(found, oracle.quantized(sent, "mxfp8"))
    assert seen == [("batch", {after, before})] * 2


def test_a_quantized_group_refuses_sends_that_torch_would_not_batch(rank, size):
    with pytest.raises(RuntimeError, match=r"pass its \.inner group"):
        dist.isend(values(), (rank + 1) % size, fp8comm.QuantizedGroup(all_reduce="mxfp8"))


@pytest.mark.ranks(3)
def test_the_two_level_sum_names_only_the_peers_of_each_hop(rank):
    plan = fp8comm.ReduceScatterPlan(values(), "mxfp8", ranks_per_node=2)
    with checker.operations() as seen:
        plan(values())
    within_and_between_nodes = [[{1}, {2}], [{0}, {2}], [{0, 1}]]
    names = ["alltoall_base", "batch"] if rank < 2 else ["batch"]
    assert seen == list(zip(names, within_and_between_nodes[rank], strict=True))


@pytest.mark.ranks(4)
def test_each_hop_on_equal_nodes_is_one_call_on_a_communicator_of_its_own(rank, fresh_group):
    plan = fp8comm.ReduceScatterPlan(values(), "mxfp8", ranks_per_node=2, group=fresh_group)
    with checker.operations() as seen, checker.capture():  # The plan has connected them.
        plan(values())
    assert seen == [("alltoall_base", {rank ^ 1}), ("alltoall_base", {rank ^ 2})]


@pytest.mark.ranks(2)
def test_ranks_cannot_connect_within_a_capture(fresh_group):
    x = values()
    with pytest.raises(RuntimeError, match="cannot connect while a CUDA graph"), checker.capture():
        fp8comm.reduce_scatter(x, "mxfp8", group=fresh_group, agree=False)


def register_fsdp(group):
    fp8comm.register_fsdp(models.shard(models.Block(), CPU, group))


def register_ddp(group):
    fp8comm.register_ddp(models.replicate(models.Block(), CPU, group))


def register_tp(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    fp8comm.register_tp(tp_models.build(), mesh, tp_models.plain_plan())


def call_a_style(group):
    mesh, layer = DeviceMesh.from_group(group, "cpu"), torch.nn.Linear(64, 12)
    torch.distributed.tensor.parallel.parallelize_module(layer, mesh, fp8comm.RowwiseParallel())
    layer(values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("program", [register_fsdp, register_ddp, register_tp, call_a_style])
def test_descriptors_travel_on_the_models_gpu_and_not_on_the_current_one(
    program, fresh_group, monkeypatch
):
    class Uploaded(BaseException):
        pass

    def upload(data, device):
        raise Uploaded(device)

    # The CPU stands for the model's GPU, in a group that has only NCCL.
    comm = communicator(fresh_group)
    comm.backends, adopt = {"cuda": "nccl"}, comm.adopt
    comm.adopt = lambda device: adopt({CPU: THIRD_GPU}[device])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_streams, "upload", upload)
    with pytest.raises(Uploaded, match="cuda:3"):
        program(fresh_group)


@pytest.mark.parametrize(("bound", "index"), [(None, 0), (THIRD_GPU, 3)])
def test_received_data_goes_to_the_gpu_that_the_group_is_bound_to(bound, index, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    comm = types.SimpleNamespace(_gpu=bound)
    assert Communicator.device_of_type(comm, "cuda") == torch.device("cuda", index)


def test_gloo_cannot_send_a_cuda_tensor_point_to_point():
    comm = types.SimpleNamespace(backends={"cpu": "gloo", "cuda": "gloo"})
    assert not Communicator.has_pairs(comm, THIRD_GPU)


WITHOUT_PAIRS = {
    "two-level sum": lambda **group: fp8comm.reduce_scatter(
        values(), "mxfp8", ranks_per_node=2, **group
    ),
    "two-level gather": lambda **group: fp8comm.all_gather(
        values(), "mxfp8", ranks_per_node=2, **group
    ).dequantize(),
    "gathering ring": lambda **group: fp8comm.all_gather_matmul(
        values(), values((64, 64)), "mxfp8", method="ring_exchange", **group
    ),
    "summing ring": lambda **group: fp8comm.matmul_reduce_scatter(
        values(), values((64, 64)), "mxfp8", method="ring_exchange", **group
    ),
}


@pytest.mark.parametrize("name", WITHOUT_PAIRS)
def test_cuda_tensors_on_gloo_travel_in_collectives_alone(name, fresh_group):
    communicator(fresh_group).has_pairs = lambda device: False
    with checker.operations() as seen:
        found = WITHOUT_PAIRS[name](group=fresh_group)
    assert seen and not {"batch", "send", "recv"} & {each.name for each in seen}
    oracle.assert_same(found, WITHOUT_PAIRS[name]())


def test_cuda_tensors_on_gloo_are_refused_by_send_recv(rank, size, fresh_group):
    communicator(fresh_group).has_pairs = lambda device: False
    with pytest.raises(fp8comm.MismatchError, match="use NCCL"):
        fp8comm.send_recv(
            values(), (rank + 1) % size, (rank - 1) % size, "mxfp8", group=fresh_group
        )


@pytest.mark.parametrize("call", [fp8comm.all_gather_matmul, fp8comm.matmul_reduce_scatter])
def test_rings_without_userbuffers_send_from_the_same_memory_every_time(
    call, fresh_group, monkeypatch
):
    # NCCL keeps what it sends from reuse, for as long as the GPU lags behind. So does this list.
    held, batch = [], dist.batch_isend_irecv
    monkeypatch.setattr(dist, "batch_isend_irecv", lambda ops: held.extend(ops) or batch(ops))
    for tokens in (24, 12, 24, 18):
        x, weight = values((tokens, 64)), values((64, 64))
        call(x, weight, "mxfp8", method="ring_exchange", group=fresh_group)
    payloads = [each for each in held if each.tensor.nbytes > STAMP_BYTES]
    assert len({each.tensor.untyped_storage().data_ptr() for each in payloads}) == 1
