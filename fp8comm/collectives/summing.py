"""What `reduce_scatter` and `all_reduce` share: ops, dtypes, and error feedback's bookkeeping."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from fp8comm import _torch_private
from fp8comm.collectives import topology
from fp8comm.collectives.agreement import Agreement, MismatchError
from fp8comm.collectives.arguments import Arguments
from fp8comm.collectives.communicator import Communicator
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.operation import Operation, checked_recipe, settle
from fp8comm.collectives.reduction import Scaling
from fp8comm.formats import Format
from fp8comm.kernels import PackOptions
from fp8comm.storage import Recipe

Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType


class Sum(Operation):
    """Build it among a call's own checks, then call `agree`."""

    residual_sizes: Sequence[int]

    def __init__(
        self,
        comm: Communicator,
        args: Arguments,
        op: Op,
        recipe: Recipe,
        feedback: ErrorFeedback | None,
        ranks_per_node: int | None,
        **settings: int | str,
    ) -> None:
        super().__init__(comm, args, checked_recipe(args, recipe))
        op_name, self.scaling = parse_op(op, comm.size)
        topology.check_ranks_per_node(ranks_per_node)
        self._ranks_per_node, self._feedback, self._settings = ranks_per_node, feedback, settings
        self._call = args.call(self.name, op=op_name, ranks_per_node=ranks_per_node, **settings)
        if feedback is not None:
            if not isinstance(feedback, ErrorFeedback):
                raise TypeError(f"error_feedback must be an ErrorFeedback, but is {feedback!r}")
            if args.stored:
                raise ValueError("error feedback applies to plain tensors; x is already quantized")
            feedback._check(self._usage)
            self._call = self._call._replace(residual_nodes=feedback._nodes)

    def agree(self, agree: bool) -> Agreement:
        agreed, nodes = settle(self.comm, self._call, agree, self._ranks_per_node)
        self.seat = self.comm.seat(nodes, self.device)
        self._blind = not agree and not self._ranks_per_node
        return agreed

    def check_residuals(self, agreed: Agreement) -> None:
        for rank, call in zip(agreed.global_ranks, agreed.calls, strict=True):
            if call.residual_nodes not in (None, self.seat.topology.fingerprint):
                raise MismatchError(
                    f"the ErrorFeedback on rank {rank} was built for another division into nodes "
                    f"than {self.seat.topology}; reset() it"
                )

    def begin_feedback(self) -> tuple[Callable[[], list[PackOptions] | None], list[torch.Tensor]]:
        """Read the loss scale now. Returns the job's step, and the tensors that it uses."""
        feedback = self._feedback
        if feedback is None:
            return lambda: None, []
        self.bind_feedback()
        loss_scale = feedback._current_scale(self.device)
        step = functools.partial(feedback._step, loss_scale, self.residual_sizes)
        return step, [loss_scale, *feedback._state.values()]

    def bind_feedback(self) -> None:
        if self._feedback is not None:
            self._feedback._check(self._usage)
            nodes, elements = self.seat.topology.fingerprint, sum(self.residual_sizes)
            self._feedback._bind(self._usage, nodes, elements, self.device)

    def warn_if_blind(self) -> None:
        if self._blind and self.comm.may_span_unseen_nodes():
            self.comm.warn_once(
                "unseen nodes",
                "this group spans nodes, but with agree=False it sums as if on one, which sends "
                "several times the bytes between them; call fp8comm.detect_topology(group) once",
            )

    @functools.cached_property
    def _usage(self) -> str:
        tensors = ", ".join(
            f"{each.shape}{' exact' if each.format.is_exact else ''}" for each in self.descriptors
        )
        along = "".join(f" with {name} {value}" for name, value in self._settings.items())
        return f"{self.name} of {tensors}{along} on rank {self.comm.rank} of {self.comm.size}"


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
        torch.float32 if index in call.stored and not each.format.is_exact else each.dtype
        for call in set(agreed.calls)
        for index, each in enumerate(call.tensors)
    }
    return functools.reduce(torch.promote_types, dtypes)


def lossy_sizes(sizes: Sequence[int], formats: Sequence[Format]) -> list[int]:
    """`exact` loses nothing, so it needs no residual."""
    return [0 if fmt.is_exact else size for size, fmt in zip(sizes, formats, strict=True)]


def source_formats(formats: Sequence[Format], two_levels: bool) -> Sequence[Format]:
    """A format for each thing that a reduction packs from: in two levels, one buffer of sums."""
    return [min(formats, key=lambda fmt: fmt.is_exact)] if two_levels else formats
