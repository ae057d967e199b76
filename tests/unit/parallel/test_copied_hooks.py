"""A tensor-parallel model holds its hooks, so they are copied and pickled with it."""

import copy
import threading
import types

import fp8comm


def test_hooks_of_a_release_without_trials_can_be_removed():
    state = vars(fp8comm.Hooks())
    for name in ("_groups", "_trial", "_loaded_earlier"):
        del state[name]
    hooks = fp8comm.Hooks.__new__(fp8comm.Hooks)
    hooks.__setstate__(state)
    hooks.remove()
    assert not hooks.active


def test_a_copy_takes_no_part_in_its_originals_trial():
    hooks = fp8comm.Hooks()
    hooks._trial = types.SimpleNamespace(is_running=True, uncopyable=threading.Lock())
    with hooks.suspended():  # As in a stock block.
        twin = copy.deepcopy(hooks)
    assert twin.active and twin._trial is None
