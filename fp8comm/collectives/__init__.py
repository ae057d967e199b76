"""Quantized collectives on torch.distributed.

From the bottom up: `message` says what travels, `codec` packs it and `transport` moves it;
`deliver`, `reduction` and `round_trip` join those into one rank's side of an exchange; `agreement`
and `lanes` say whether and when it runs; `gather`, `scatter`, `allreduce` and `one_sender` are the
functions that users call.
"""

from fp8comm.collectives.agreement import MismatchError, detect_topology
from fp8comm.collectives.allreduce import AllReducePlan, all_reduce
from fp8comm.collectives.counting import Counters, count, counters
from fp8comm.collectives.feedback import ErrorFeedback
from fp8comm.collectives.gather import AllGatherPlan, all_gather, all_to_all
from fp8comm.collectives.gathered import GatheredStorage
from fp8comm.collectives.lanes import Handle
from fp8comm.collectives.one_sender import broadcast, recv, send
from fp8comm.collectives.scatter import ReduceScatterPlan, reduce_scatter

__all__ = [
    "AllGatherPlan",
    "AllReducePlan",
    "Counters",
    "ErrorFeedback",
    "GatheredStorage",
    "Handle",
    "MismatchError",
    "ReduceScatterPlan",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "count",
    "counters",
    "detect_topology",
    "recv",
    "reduce_scatter",
    "send",
]
