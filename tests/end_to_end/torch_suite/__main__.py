"""Runs the installed torch's own distributed tests through fp8comm, and writes their outcomes.

    python -m tests.end_to_end.torch_suite OUTCOMES.json [PART_OF_A_NAME ...]

Each test runs on ranks that are forked from this process, with every process group an `exact`
`QuantizedGroup`. If it builds a DDP model, it runs again with `exact` hooks on that. Only a test
that fails runs on stock torch too.
"""

import contextlib
import datetime
import functools
import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import types
import unittest
from pathlib import Path

import torch
import torch._dynamo  # DDP imports it, which would take every rank seconds.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal import common_distributed, common_utils

import fp8comm
from tests.end_to_end.torch_suite import without_gpus

WORLD_SIZES = (2, 4)
"""A test runs at the first at which it is not skipped."""
HANG_SECONDS = 600
OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


def after(owner, name, then):
    """Patch a function, so that it returns `then(its result, its arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, **kwargs):
        return then(original(*args, **kwargs), *args)

    setattr(owner, name, patched)


def through_group():
    def wrap(inner, *_):
        if not isinstance(inner, dist.ProcessGroup):
            return inner
        return fp8comm.QuantizedGroup(inner, **dict.fromkeys(OPERATIONS, "exact"), min_bytes=0)

    c10d = dist.distributed_c10d
    after(dist, "init_process_group", lambda *_: c10d._update_default_pg(wrap(dist.group.WORLD)))
    after(c10d, "new_group", wrap)
    dist.new_group = c10d.new_group


def through_hooks():
    register_comm_hook = DistributedDataParallel.register_comm_hook

    def take_only_ours(model, *args, **kwargs):
        if not any(type(arg).__module__.startswith("fp8comm") for arg in args):
            raise unittest.SkipTest("it has a hook of its own, and DDP takes only one")
        register_comm_hook(model, *args, **kwargs)

    def register(_, model, *args):
        fp8comm.register_ddp(model, grads="exact")

    DistributedDataParallel.register_comm_hook = take_only_ours
    DistributedDataParallel._register_builtin_comm_hook = take_only_ours
    after(DistributedDataParallel, "__init__", register)


WAYS = {"group": through_group, "hooks": through_hooks, "stock": lambda: None}


def load_tests(size):
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    # torch asks for 8 ranks, but these tests use only ranks 1 and 2.
    common_distributed.skip_if_small_worldsize = unittest.skipIf(size < 3, "too few ranks")
    name = "torch.testing._internal.distributed.distributed_test"
    sys.modules.pop(name, None)
    suite = importlib.import_module(name)

    def sleep(seconds):  # Its barrier polls a folder ten times a second.
        time.sleep(0.005 if seconds == 0.1 else seconds)

    suite.time = types.SimpleNamespace(time=time.time, sleep=sleep)

    class Tests(suite.DistributedTest._DistTestBase, common_utils.TestCase):
        world_size = str(size)

        def call_dist_op(self, title, is_async, op, *args, secondary_op_call=None, **options):
            """As torch's, but without a profiler in which to look for gloo's own events."""
            for name in ("expect_event", "profile_cuda", "tensor_shapes"):
                options.pop(name, None)
            works = [op(*args, **options), *([secondary_op_call()] if secondary_op_call else [])]
            for work in works * is_async:
                work.wait()

        def _run_uneven_inputs_test(self, case, *args, **kwargs):
            if isinstance(case.inp, torch.Tensor) and case.inp.ndim == 4:
                case = case._replace(inp=case.inp[..., :16, :16])  # 1000×1000 is for GPUs.
            with contextlib.suppress(unittest.SkipTest):  # Of its cases, only some have a hook.
                super()._run_uneven_inputs_test(case, *args, **kwargs)

    return suite, Tests


def run_rank(suite, test, way, rank, folder, pipe):
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ["TEMP_DIR"] = folder
    name, models = test._testMethodName, []
    test.rank, test.file_name, test.init_method = rank, f"{folder}/store", f"file://{folder}/store"
    after(DistributedDataParallel, "__init__", lambda *_: models.append(None))
    WAYS[way]()
    try:
        seconds = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
        timeout, size = datetime.timedelta(seconds=seconds), int(test.world_size)
        dist.init_process_group("gloo", test.init_method, timeout, size, rank)
        test._barrier()
        common_utils.set_rng_seed()
        with without_gpus.GpusAreTheCpu(), fp8comm.count() as sent:
            getattr(test, name)()
        test._barrier()
        outcome = {"status": "passed", "exchanges": sent.calls, "has_ddp": bool(models)}
    except (unittest.SkipTest, SystemExit) as reason:
        outcome = {"status": "skipped", "cause": str(reason)}
    except Exception:
        outcome = {"status": "failed", "cause": traceback.format_exc(), "has_ddp": bool(models)}
    pipe.send(outcome)
    time.sleep(HANG_SECONDS)  # Until the parent ends it: its peers may still need its sockets.


def run(suite, test, way):
    """The outcome on the first rank that does not pass, or else on the one that sent most."""
    fork, outcomes = multiprocessing.get_context("fork"), []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("barrier", "test_dir"):  # Its tests expect these.
            os.mkdir(f"{folder}/{name}")
        ranks = {}
        for rank in range(int(test.world_size)):
            ours, theirs = fork.Pipe(duplex=False)
            ranks[ours] = fork.Process(
                target=run_rank, args=(suite, test, way, rank, folder, theirs), daemon=True
            )
            ranks[ours].start()
            theirs.close()
        waiting = set(ranks)
        try:
            while waiting:
                pipe, *_ = multiprocessing.connection.wait(waiting, HANG_SECONDS) or [None]
                if pipe is None:
                    return {"status": "failed", "cause": "it hangs", "has_ddp": True}
                waiting.remove(pipe)
                outcomes.append(pipe.recv())
                if outcomes[-1]["status"] != "passed":
                    return outcomes[-1]
        except EOFError:
            log = Path(folder, "log").read_text(errors="replace")
            return {"status": "failed", "cause": f"a rank died: {log}", "has_ddp": True}
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()
    return max(outcomes, key=lambda outcome: outcome["exchanges"])


def run_all_ways(suite, test):
    method = getattr(test, test._testMethodName)
    if getattr(method, "__unittest_skip__", False):
        return {"group": {"status": "skipped", "cause": method.__unittest_skip_why__}}
    outcomes = {"group": run(suite, test, "group")}
    if outcomes["group"].get("has_ddp"):
        outcomes["hooks"] = run(suite, test, "hooks")
    if any(outcome["status"] == "failed" for outcome in outcomes.values()):
        outcomes["stock"] = run(suite, test, "stock")
    return outcomes


def main(path, *parts):
    torch.set_num_threads(1)
    without_gpus.install()
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # Inductor takes minutes.
    results = {}
    for size in WORLD_SIZES:
        suite, tests = load_tests(size)
        gc.freeze()  # Or each forked rank would copy most of this process, to look for garbage.
        for name in unittest.TestLoader().getTestCaseNames(tests):
            has_run = name in results and results[name]["group"]["status"] != "skipped"
            if not has_run and any(part in name for part in parts or [""]):
                start, results[name] = time.monotonic(), run_all_ways(suite, tests(name))
                statuses = {way: outcome["status"] for way, outcome in results[name].items()}
                print(
                    f"{name}, {size} ranks, {time.monotonic() - start:.1f} s:", statuses, flush=True
                )
                Path(path).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
