"""Lets groups that cannot call each other make one decision: the first to decide sets it."""

import json
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from fp8comm.transport import stamp_of


def first_in_the_job(question: Hashable, answer: Any) -> Any:
    """The first answer that any rank of the job has given to `question`. It waits for no rank."""
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return json.loads(store.compare_set(f"fp8comm/{stamp_of(question):x}", "", json.dumps(answer)))
