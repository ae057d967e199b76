"""Lets groups that cannot call each other make one decision: the first to decide sets it."""

import collections
import json
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from fp8comm.transport import stamp_of

_times_asked = collections.Counter[int]()


def first_in_the_job(question: Hashable, answer: Any) -> Any:
    """The first answer that any rank of the job has given to `question`. It waits for no rank.

    A question that this rank asks for the second time is a new one, and so on.
    """
    _times_asked[stamp := stamp_of(question)] += 1
    key = f"fp8comm/{stamp:x}/{_times_asked[stamp]}"
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return json.loads(store.compare_set(key, "", json.dumps(answer)))
