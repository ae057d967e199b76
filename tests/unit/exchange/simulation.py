"""Runs every rank's exchange in one process, taking turns, with mailboxes for a network."""

import collections

import torch

from fp8comm import kernels
from fp8comm.exchange import Run
from fp8comm.transport import Transport


class _NotYetError(Exception):
    pass


class Mailboxes(Transport):
    """As on gloo, messages match by peer, tag and order, and must agree in size and stamp."""

    def __init__(self, rank, boxes):
        self.rank, self.boxes, self.sent = rank, boxes, collections.Counter()

    def send(self, posted, chunk):
        transfer, buffer, _ = posted
        for peer, offset, nbytes in transfer.sends[chunk]:
            stamps = transfer.stamp, transfer.sent_stamps.get(peer)
            message = buffer.narrow(0, offset, nbytes).clone()
            self.boxes[self.rank, peer, transfer.tag].append((stamps, message))
            self.sent[peer] += nbytes

    def wait(self, posted, chunk):
        transfer, buffer, _ = posted
        spans = transfer.receives[chunk]
        needed = collections.Counter((span.peer, self.rank, transfer.tag) for span in spans)
        if any(len(self.boxes[box]) < count for box, count in needed.items()):
            raise _NotYetError
        for peer, offset, nbytes in spans:
            stamps, message = self.boxes[peer, self.rank, transfer.tag].popleft()
            assert stamps == (transfer.stamp, transfer.received_stamps.get(peer))
            assert len(message) == nbytes
            buffer[offset : offset + nbytes] = message


def run(exchanges, inputs, outputs, options=None):
    """Each argument has an entry for each rank. Returns the bytes that each sent to each peer."""
    boxes, pending, transports = collections.defaultdict(collections.deque), [], []
    for rank, (exchange, ins, outs) in enumerate(zip(exchanges, inputs, outputs, strict=True)):
        exchange.check(ins, outs, torch.device("cpu"))
        buffer = torch.full((exchange.nbytes,), 0xFF, dtype=torch.uint8)
        of_stages = options[rank] if options else [kernels.NO_OPTIONS] * len(exchange.stages)
        transports.append(transport := Mailboxes(rank, boxes))
        state = Run(transport, buffer, kernels, ins, outs, of_stages, exchange.views)
        pending.append((collections.deque(exchange.steps), state))
    while left := sum(len(steps) for steps, _ in pending):
        for steps, state in pending:
            try:
                while steps:
                    steps[0].run(state)
                    steps.popleft()
            except _NotYetError:
                pass
        assert sum(len(steps) for steps, _ in pending) < left, "the ranks wait for each other"
    assert not any(boxes.values()), "a message was never received"
    return [transport.sent for transport in transports]
