"""What runs an exchange: a group's state, agreement, queues, error feedback and counters."""

from fp8comm.runtime import frames
from fp8comm.runtime.agreement import Agreeing, assume, compare, detect_topology
from fp8comm.runtime.communicator import Communicator, communicator, process_group
from fp8comm.runtime.counting import Counters, compared, count, counters, record, record_stock
from fp8comm.runtime.error_meter import Errors, Meter
from fp8comm.runtime.feedback import ErrorFeedback, FeedbackStep
from fp8comm.runtime.frames import Call
from fp8comm.runtime.handle import Handle, resolved
from fp8comm.runtime.health import MismatchError
from fp8comm.runtime.job import PLAIN, Job
from fp8comm.runtime.nodes import NODE, RANKS_PER_NODE, check_ranks_per_node
from fp8comm.runtime.peer_memory import MAX_WINDOW_BYTES, PEER_MEMORY
from fp8comm.runtime.queues import Queue
from fp8comm.runtime.residuals import Residual, Residuals
from fp8comm.runtime.verdict import Agreement
