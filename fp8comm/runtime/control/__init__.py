"""How ranks tell each other about a call before its payload travels, and refuse it together.

A rank describes its side as a `Call`. Groups and meshes compare theirs in an `agreeing` block;
pairs use `send_frame` and `recv_frame`. Groups that cannot wait for each other use
`first_in_the_job`, and measurements take the time of the `slowest` rank.
"""

from fp8comm.runtime.control.agreement import Agreeing, agreeing, compare_on, slowest
from fp8comm.runtime.control.frames import Call, Setting, refusal
from fp8comm.runtime.control.pairs import Pair, recv_frame, send_frame
from fp8comm.runtime.control.precedent import first_in_the_job
from fp8comm.runtime.control.verdict import Agreement, raise_refusals
