"""What runs an exchange: a group's state, agreement, queues, error feedback and counters."""

from fp8comm.runtime.communicator import (
    Communicator,
    Holdings,
    communicator,
    detect_topology,
    process_group,
)
from fp8comm.runtime.control import (
    Agreeing,
    Agreement,
    Call,
    Pair,
    Setting,
    agreeing,
    first_in_the_job,
    raise_refusals,
    recv_frame,
    refusal,
    send_frame,
    slowest,
)
from fp8comm.runtime.counting import (
    Counters,
    compared,
    count,
    counters,
    record,
    record_stock,
    uncounted,
)
from fp8comm.runtime.error_meter import Errors, Meter
from fp8comm.runtime.feedback import ErrorFeedback
from fp8comm.runtime.handle import Handle, resolved
from fp8comm.runtime.health import MismatchError
from fp8comm.runtime.job import PLAIN, Job
from fp8comm.runtime.leases import SCRATCH, Lease, Lifetime, lease
from fp8comm.runtime.nodes import NODE, RANKS_PER_NODE, check_ranks_per_node, within_nodes_format
from fp8comm.runtime.peer_memory import MAX_WINDOW_BYTES, PEER_MEMORY
from fp8comm.runtime.profiling import profiled
from fp8comm.runtime.queues import Queue
from fp8comm.runtime.residuals import Residual, Residuals
