"""A stand-in for a CUDA future, such as a communication hook gives to DDP."""

import torch

from tests.cuda.checker import streams


class Future(torch.futures.Future):
    """Records an event when it completes. DDP waits for that in C++, where we cannot see it."""

    def set_result(self, result):
        event = streams.current().record_event()
        if torch._C._current_autograd_node() is None:
            # Under `join()`, and in a static graph's first step, DDP waits at once.
            event.wait(streams.default)
        else:
            # DDP queues its own callback, which reads the buckets, after its last hook.
            torch.autograd.Variable._execution_engine.queue_callback(event.wait)
        super().set_result(result)
