"""Pure functions from descriptors and a topology to an `Exchange`. Nothing here has a group.

`message` says what travels. `tables` turns that into kernel steps and `transfers` into transfer
steps, from which `gather`, `reduce`, `all_reduce` and `ring` build exchanges. A sum takes `rounds`
of one or two `hops`; `node_sums` has the two. `columns` and `windows` point an exchange's kernels
at other tensors and at peers' memory.
"""

from fp8comm.exchange.all_reduce import Stretch, all_reduce
from fp8comm.exchange.columns import Columns
from fp8comm.exchange.exchange import Exchange, Traffic, WindowSpec
from fp8comm.exchange.gather import all_gather, all_to_all, broadcast, carried, send_recv
from fp8comm.exchange.message import (
    Message,
    Piece,
    Slot,
    back_to_back,
    by_peer,
    shard_lengths,
    slices,
    whole_tensors,
    wire_stamp,
)
from fp8comm.exchange.reduce import reduce_scatter
from fp8comm.exchange.ring import ring_gather, ring_scatter
from fp8comm.exchange.rounds import round_count
from fp8comm.exchange.steps import (
    Input,
    LastPause,
    Move,
    Pause,
    Post,
    Run,
    Scaling,
    Send,
    Sent,
    Step,
    Wait,
)
from fp8comm.exchange.tables import Sums
from fp8comm.exchange.topology import Network, Topology, consecutive
from fp8comm.exchange.transfers import equal_slots, node_window
from fp8comm.exchange.windows import direct
