"""`broadcast`: receivers learn shape, format and dtype from the sender."""

from typing import overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from fp8comm import exchange, runtime, storage
from fp8comm.collectives.arguments import Value, one_tensor, warn_if_no_smaller
from fp8comm.collectives.options import Async, Blocking, Fmt, Sending, Storage
from fp8comm.exchange import Message, Piece, whole_tensors
from fp8comm.formats import get_format
from fp8comm.runtime import PLAIN, Call, Communicator, Handle, Job, agreeing, communicator
from fp8comm.storage import Recipe, StochasticRounding


@overload
def broadcast(
    x: Value | None, src: int, fmt: Fmt = ..., *, async_op: Blocking = ..., **kw: Unpack[Sending]
) -> Storage: ...
@overload
def broadcast(
    x: Value | None, src: int, fmt: Fmt = ..., *, async_op: Async, **kw: Unpack[Sending]
) -> Handle[Storage]: ...
@overload
def broadcast(
    x: Value | None, src: int, fmt: Fmt = ..., *, async_op: bool, **kw: Unpack[Sending]
) -> Storage | Handle[Storage]: ...
def broadcast(
    x: Value | None,
    src: int,
    fmt: Fmt = None,
    *,
    rounding: StochasticRounding | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Storage | Handle[Storage]:
    """Give every rank the quantized `x` of one rank.

    Args:
        x: A tensor or a storage; receivers may pass None. A plain tensor, the sender's too, is
            overwritten with the decoded values, so that all copies are equal.
        src: The sender's global rank.
        fmt: The format on the wire, such as "mxfp8"; receivers may pass None.
        rounding, group, async_op: As for `all_gather`.

    Returns:
        The sender's storage.

    Raises:
        MismatchError: On every rank, if the calls do not fit together or one has a bad argument.
    """
    with agreeing(comm := communicator(group), "broadcast") as ranks:
        root = comm.group_rank(src, "src")
        recipe = Recipe(None, rounding) if comm.rank == root else PLAIN
        args = one_tensor(comm, x, fmt, recipe, "broadcast") if comm.rank == root else None
        outs = [] if x is None or (args and args.stored) else [_writable(comm, x)]
        device = args.device if args else outs[0].device if outs else None
        is_trained = args and outs and isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
        if args and is_trained and not args.descriptors[0].format.is_exact:
            raise ValueError(
                "broadcast would overwrite the sender's trainable parameter with its quantized "
                "values, which loses small updates; send fp8comm.quantize(x.detach(), fmt) to keep "
                "it, or x.detach() to overwrite it"
            )
        call = Call(
            "broadcast",
            (("src", src),),
            args.descriptors if args else (),
            out_shapes=tuple(tuple(out.shape) for out in outs),
            device=device.type if device else None,
            format=None if fmt is None else str(get_format(fmt)),
        )
        agreed = ranks.agree(call)
        calls, sender = agreed.calls, agreed.calls[root]
        (sent,) = sender.tensors
        agreed.require_equal("format", (theirs.format or str(sent.format) for theirs in calls))
        agreed.require_equal("device type", (theirs.device or sender.device for theirs in calls))
        agreed.check_out_shapes(lambda _: [sent.shape])

        queue = comm.queue(device or comm.device_of_type(sender.device))
        arriving = Message([Piece(sent, 0, (outs[0] if outs else sent).dtype)])
        network, stored = comm.network(queue, agreed.topology), args.stored if args else ()
        moves = exchange.broadcast(network, root, whole_tensors([sent]), arriving, stored)
        lease, inputs = runtime.lease(queue, moves, private=True), args.inputs() if args else []
        job = Job(queue, moves, inputs, outs, lease=lease, recipe=recipe, in_place=True)
        assert lease.buffer is not None
        result = job.submit("broadcast", sent.view(lease.buffer, 0), async_op)
    warn_if_no_smaller(comm, [sent])
    return result


def _writable(comm: Communicator, x: object) -> torch.Tensor:
    storage.check_input(x, "x")
    assert isinstance(x, torch.Tensor)
    comm.check_device(x.device)
    storage.check_out(x.detach(), x.shape, x.device)
    return x.detach()
