"""What `reduce_scatter` and `all_reduce` share: ops, dtypes, and the checks on error feedback."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _torch_private, runtime
from fp8comm.collectives.arguments import Arguments, share_memory, spelled
from fp8comm.collectives.options import Op
from fp8comm.collectives.plan import Collective, Inputs, Tensors
from fp8comm.exchange import Scaling
from fp8comm.formats import FormatLike, check_takes_rounding
from fp8comm.runtime import Agreeing, Agreement, Call, ErrorFeedback, MismatchError, agreeing

_UNCHECKED = " unchecked"


class Reduction(Collective):
    """Building it checks the arguments and agrees; a subclass's `lay_out` makes the exchange."""

    def __init__(
        self,
        ranks: Agreeing,
        args: Arguments,
        op: Op,
        feedback: ErrorFeedback | None,
        within_nodes: FormatLike | None,
        dims: Sequence[int] = (),
    ) -> None:
        self.adjust(args)
        op_name, self.scaling = parse_op(op, args.comm.size)
        self.feedback, self.dims = feedback, dims
        self._near = near = runtime.within_nodes_format(within_nodes)
        if near and args.recipe.rounding:
            check_takes_rounding(near)
        call = args.call(self.name, dims, op=op_name, within_nodes=near and str(near))
        if feedback is not None:
            call = call._replace(residual_nodes=self._check_feedback(feedback, args))
        self.agreed = ranks.agree(call)
        super().__init__(args, self.agreed.topology, near)
        self._assumes_nodes = not ranks.with_peers and not args.ranks_per_node
        self.lay_out(args)
        self._bind_feedback(ranks.with_peers)

    def lay_out(self, args: Arguments) -> None:
        raise NotImplementedError

    def connect(self) -> None:
        self.comm.connect(self.device, self.network.topology)

    def run(self, result: Any, /, inputs: Inputs, outs: Tensors, async_op: bool) -> Any:
        sizes = self.exchange.residual_sizes
        step = self._bound(self.feedback)._step(sizes, self.device) if self.feedback else None
        in_place = self.is_in_place or share_memory(inputs, outs)
        job = self.new_job(
            self.exchange, inputs, outs, lease=self.lease, feedback=step, in_place=in_place
        )
        return job.submit(self.name, result, async_op, self.counters)

    def _bound(self, feedback: ErrorFeedback) -> ErrorFeedback:
        feedback._check(self._usage)  # It may have been loaded or reset since a plan's last call.
        sizes, nodes = self.exchange.residual_sizes, self.network.topology.fingerprint
        feedback._bind(self._usage, nodes, sum(sizes), self.device)
        return feedback

    def warn(self) -> None:
        super().warn()
        if self._assumes_nodes and self.comm.may_span_unseen_nodes():
            self.comm.warn_once(
                "unseen nodes",
                "this group spans nodes, but with agree=False it sums as if on one, which sends "
                "several times the bytes between them; call fp8comm.detect_topology(group) once",
            )

    def _check_feedback(self, feedback: ErrorFeedback, args: Arguments) -> str | None:
        if not isinstance(feedback, ErrorFeedback):
            raise TypeError(f"error_feedback must be an ErrorFeedback, but is {feedback!r}")
        if args.stored:
            raise ValueError("error feedback applies to plain tensors; x is already quantized")
        shapes = (f"{d.shape}{' exact' if d.format.is_exact else ''}" for d in args.descriptors)
        along = f" with dim {spelled(self.dims)}" if self.dims else ""
        along += f", in {self._near} within nodes," if self._near else ""
        where = f"on rank {args.comm.rank} of {args.comm.size}"
        self._usage = f"{self.name} of {', '.join(shapes)}{along} {where}"
        feedback._check(self._usage)
        return feedback._nodes and feedback._nodes + _UNCHECKED * feedback._is_unchecked

    def _bind_feedback(self, with_peers: bool) -> None:
        """A loaded residual's length can be checked only after agreeing, so ranks agree again."""
        topology, agreed = self.network.topology, self.agreed
        found = {agreed.calls[rank].residual_nodes: rank for rank in reversed(agreed.known_ranks)}
        for nodes, rank in found.items():
            if nodes and nodes.removesuffix(_UNCHECKED) != topology.fingerprint:
                raise MismatchError(
                    f"the ErrorFeedback on rank {agreed.global_ranks[rank]} was built for another "
                    f"division into nodes than {topology}; reset() it"
                )
        again = with_peers and any(nodes and nodes.endswith(_UNCHECKED) for nodes in found)
        with agreeing(self.comm, self.name, again) as ranks:
            if self.feedback:
                self._bound(self.feedback)
            if again:
                ranks.agree(Call(self.name))


def parse_op(op: Op, size: int) -> tuple[str, Scaling]:
    """A name for ranks to compare, and what to do to the float32 sum."""
    if isinstance(op, str):
        kind = op.lower()
    else:
        kinds = dist.ReduceOp.RedOpType
        given = getattr(op, "op", op)  # isinstance cannot tell a ReduceOp from its kind.
        kind = given.name.lower() if isinstance(given, kinds) else repr(op)
    if kind == "sum" or (kind == "avg" and size == 1):
        return kind, Scaling()
    if kind == "avg":
        # Dividing by a power of two equals multiplying, which is cheaper.
        return kind, Scaling(factor=1 / size) if size & (size - 1) == 0 else Scaling(divisor=size)
    if kind == "premul_sum" and type(op) is dist.ReduceOp:
        factor = _torch_private.premultiplier(op)
        if not isinstance(factor, float) or not math.isfinite(factor):
            raise ValueError(f"PREMUL_SUM needs a finite number as its factor, but has {factor!r}")
        return f"sum times {factor}", Scaling(factor=factor)
    raise ValueError(f"op must be 'sum' or 'avg', as a string or a ReduceOp, but is {kind}")


def local_dtype(agreed: Agreement) -> torch.dtype:
    """A dtype that holds every value of every rank exactly. A storage's values need float32."""
    dtypes = {
        torch.float32 if index in call.stored and not sent.format.is_exact else sent.dtype
        for call in set(agreed.calls)
        for index, sent in enumerate(call.tensors)
    }
    return functools.reduce(torch.promote_types, dtypes)
