"""The public calls and plans. Each checks its arguments, agrees, gets an exchange and runs it."""

import sys

from fp8comm import exchange, runtime
from fp8comm.collectives.all_gather import AllGatherPlan, all_gather, gather_shards
from fp8comm.collectives.all_reduce import AllReducePlan, all_reduce
from fp8comm.collectives.all_to_all import all_to_all, exchange_rows
from fp8comm.collectives.arguments import Value, describe, share_memory
from fp8comm.collectives.broadcast import broadcast
from fp8comm.collectives.gathered import GatheredStorage
from fp8comm.collectives.mistakes import check_is_no_torch_argument, explaining
from fp8comm.collectives.options import Op
from fp8comm.collectives.point_to_point import recv, send, send_recv
from fp8comm.collectives.reduce_scatter import ReduceScatterPlan, reduce_scatter
from fp8comm.collectives.reductions import parse_op

# Where pickles of version 1 look for `ErrorFeedback`, `Counters` and `Topology`.
sys.modules[f"{__name__}.feedback"] = sys.modules[f"{__name__}.counting"] = runtime
sys.modules[f"{__name__}.topology"] = exchange
# Where pickles of version 2 look for `Errors` and `Meter`.
sys.modules[f"{runtime.__name__}.errors"] = runtime
