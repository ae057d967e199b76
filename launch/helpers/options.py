"""The command line of train.py."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch

import fp8comm
from fp8comm.cli.options import positive
from helpers import checkpoint

FORMAT = "int8_cubic"


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train a language model with quantized communication. Start it with torchrun.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument_group("model and text").add_argument
    add("--model", help="a Hugging Face causal model's name or folder, in place of the built-in")
    add("--text", type=Path, help="a UTF-8 file, in place of the Python reference")
    add("--width", type=positive, default=128, help="of the built-in model")
    add("--depth", type=positive, default=2, help="of the built-in model")
    add("--context", type=positive, default=64, help="tokens in a sequence")

    add = parser.add_argument_group("communication").add_argument
    add("--parallel", choices=("fsdp", "ddp"), default="fsdp", help="shard or replicate the model")
    add("--replicas", type=positive, default=1, help="copies of the sharded model (HSDP)")
    add("--weights", type=format_or_none, default=FORMAT, help="FSDP's gathers; none is stock")
    add("--weight-differences", action="store_true", help="gather the weights' changes")
    add("--grads", type=format_or_none, default=FORMAT, help="reductions; none is stock")
    add("--replica-format", type=format_or_none, help="between replicas; None is stock")
    add("--within-nodes", type=format_or_none, help="the gradients' hop in a node; None is exact")
    add("--error-feedback", action="store_true", help="for gradients")
    add("--stochastic-rounding", action="store_true", help="for gradients")

    add = parser.add_argument_group("tensor parallelism").add_argument
    add("--tp", type=positive, default=1, metavar="N", help="ranks that share each matmul")
    add("--activations", type=format_or_none, default=FORMAT, help="forward; none is stock")
    add("--overlap-config", type=overlap_config, metavar="FILE", help="as launch/overlap.yaml")

    add = parser.add_argument_group("training").add_argument
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    add("--dtype", choices=("bfloat16", "float32"), default=dtype, help="to compute in")
    add("--steps", type=positive, default=200, help="in all, those before a resume included")
    add("--batch", type=positive, default=8, help="sequences for each data-parallel rank")
    add("--lr", type=float, help="peak learning rate; None is 2e-3, or 5e-5 with --model")
    add("--seed", type=int, default=0, help="for the weights and the order of the text")
    add("--checkpoint", type=Path, metavar="FOLDER", help="to save in; all nodes must share it")
    add("--save-every", type=positive, default=1000, metavar="STEPS", help="and after the last")
    add("--resume", action="store_true", help="from the last checkpoint, if there is one")

    args = parser.parse_args(arguments)
    if args.lr is None:
        args.lr = 5e-5 if args.model else 2e-3
    if problem := find_problem(args):
        parser.error(problem)
    return args


def find_problem(args: argparse.Namespace) -> str | None:
    if "WORLD_SIZE" not in os.environ:
        return "start this with torchrun, as in: torchrun --nproc-per-node 2 launch/train.py"
    ranks = int(os.environ["WORLD_SIZE"])
    if ranks % args.replicas:
        return f"--replicas {args.replicas} does not divide the {ranks} ranks"
    if ranks % (args.replicas * args.tp):
        return f"--tp {args.tp} does not divide the {ranks // args.replicas} ranks of a replica"
    if args.parallel == "ddp" and args.tp > 1:
        return "--tp goes with FSDP, not with DDP"
    if args.overlap_config and args.tp == 1:
        return "--overlap-config needs --tp 2 or more"
    if args.parallel == "ddp" and args.replicas > 1:
        return "--replicas is for FSDP; under DDP every rank is a replica"
    if args.weight_differences and (args.parallel == "ddp" or not args.weights):
        return "--weight-differences needs FSDP, and a format for --weights"
    if args.replica_format and args.replicas == 1:
        return "--replica-format needs --replicas 2 or more"
    if not (args.grads or args.replica_format) and (
        args.error_feedback or args.stochastic_rounding
    ):
        return "--error-feedback and --stochastic-rounding need a format for --grads"
    if args.within_nodes and not (args.grads or args.replica_format):
        return "--within-nodes needs a format for --grads"
    if args.text and not args.text.is_file():
        return f"--text {args.text} is not a file"
    if args.resume and not args.checkpoint:
        return "--resume needs --checkpoint FOLDER"
    if args.checkpoint and args.checkpoint.is_file():
        return f"--checkpoint {args.checkpoint} is a file, not a folder"
    if args.checkpoint and checkpoint.latest(args.checkpoint) and not args.resume:
        return f"{args.checkpoint} already holds checkpoints; add --resume, or name another folder"
    return None


def format_or_none(name: str) -> fp8comm.Format | None:
    try:
        return None if name == "none" else fp8comm.get_format(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, and none") from None


def overlap_config(path: str) -> fp8comm.OverlapConfig:
    try:
        return fp8comm.OverlapConfig.from_yaml(path)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
