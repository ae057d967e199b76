"""`job.py RUNS.json`: runs torchtitan's command once for each entry, and notes what it logs.

Importing torchtitan takes longer than a run, so each is forked from a process that has done it.
"""

import contextlib
import functools
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import tests.frameworks.titan.without_gpu  # noqa: F401

# isort: split
import torchtitan.train
from torchtitan import training_engine
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher
from torchtitan.observability.metrics import BaseLogger
from torchtitan.observability.sdc_replayer import SDCReplayer

from tests.frameworks.ranks import loopback_bytes
from tests.frameworks.titan import recipes

OVERRIDE = "fp8comm.integrations.torchtitan.quantize"
stock_dispatch = AllToAllTokenDispatcher._dispatch_token_exchange
stock_close = training_engine.TrainingEngine.close


def recipe(run):
    sizes = run.get("steps", 20), run.get("tokens", 128)
    config = recipes.trainer(run.get("model", "llama"), *sizes, **run.get("degrees", {}))
    if "checkpoints" in run:
        config.checkpointer = CheckpointManager.Config(**run["checkpoints"])
    config.debug.spmd_typechecking = run.get("typechecking", False)
    if run.get("validates"):
        config.validator = Validator.Config(freq=1, steps=1, dataloader=config.dataloader)
    if run.get("replays"):
        config.sdc_replayer, config.debug.deterministic = SDCReplayer.Config(), True
    return config


def log(logger, metrics, step):
    dist.barrier()
    result["logs"].append({**metrics, "step": step, "interface": loopback_bytes()})
    result["logs"][-1]["rows"] = result["rows"]
    dist.barrier()


def dispatch(self, tokens, group, received, sent):
    result["rows"] += sum(sent) - sent[self.ep_mesh.get_local_rank()]
    return stock_dispatch(self, tokens, group, received, sent)


def close(engine):
    if hooks := getattr(engine, "hooks", None):
        result["formats"] = {f"{row.side} {row.name}": str(row.format) for row in hooks.rows()}
        result["speedup"] = engine._adapter.trial and engine._adapter.trial.speedup
    stock_close(engine)


def as_a_graph(body, *, num_warmup_iterations, **kwargs):
    """Warms up and captures as torchtitan does. A replay runs none of the adapter's Python."""
    calls, engine = iter(range(10**6)), body.func.__self__

    def call(*args):
        index = next(calls)
        if index > num_warmup_iterations:
            stock = training_engine.TrainingEngine._forward_backward_body
            return stock(engine, *args, **body.keywords)
        with contextlib.ExitStack() as capture:
            if index == num_warmup_iterations:  # Either of these would make the host wait.
                for name in ("Hooks.measuring", "runtime.control.agreement._compare"):
                    capture.enter_context(mock.patch(f"fp8comm.{name}", side_effect=AssertionError))
            return body(*args)

    return call


def train(name, run):
    sys.modules["__main__"].configured = functools.partial(recipe, run)
    sys.argv[1:] = ["--module", "__main__", "--config", "configured"]
    sys.argv += ["--output-dir", run.get("folder", name)]
    sys.argv += ["--resume-step", str(run["resume"])] if "resume" in run else []
    if (settings := run.get("settings")) is not None:
        sys.argv += ["--override", f"{OVERRIDE}={json.dumps(settings)}" if settings else OVERRIDE]
    graphs = {"cuda_graphs_supported": lambda: True, "wrap_fwd_bwd_with_cuda_graph": as_a_graph}
    with contextlib.ExitStack() as stack:
        warn = stack.enter_context(mock.patch("fp8comm._text.warn"))
        if run.get("graphs"):
            stack.enter_context(mock.patch.multiple(training_engine, **graphs))
        if run.get("fails"):
            stack.push(lambda kind, error, _: result.update(error=str(error)) or True)
        torchtitan.train.main()
    result["warnings"] = [call.args[0] for call in warn.call_args_list]


BaseLogger.log, training_engine.TrainingEngine.close = log, close
AllToAllTokenDispatcher._dispatch_token_exchange = dispatch
torchtitan.trainer.time = mock.Mock(wraps=time, sleep=lambda seconds: None)
rank = os.environ["RANK"]
for name, run in json.loads(Path(sys.argv[1]).read_text()).items():
    if (child := os.fork()) == 0:
        meeting = f"file://{Path(f'{name}.store').absolute()}"
        place = {"rank": int(rank), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group = functools.partial(dist.init_process_group, **place)
        dist.init_process_group.keywords["init_method"] = meeting
        result = {"logs": [], "rows": 0}
        train(name, run)
        result["seconds"] = time.process_time()
        Path(f"{name}-{rank}.json").write_text(json.dumps(result))
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(f"the run {name} failed")
