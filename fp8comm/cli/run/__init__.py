"""Run an unchanged training script, and register each of its FSDP2 or DDP models.

As in: torchrun --nproc-per-node 8 -m fp8comm run --trial train.py ARGUMENTS. It also works under
`accelerate launch -m` and srun. torch is imported before the script's first line.
"""

import argparse
import os

from fp8comm.cli import options
from fp8comm.cli.run import script
from fp8comm.cli.run.models import Models
from fp8comm.parallel import DEFAULT_STEPS, check_steps

_FORMATS = {
    "weights": "of FSDP's all-gather: auto (the default), stock, or a format's name",
    "grads": "of FSDP's reduce-scatter or DDP's all-reduce, likewise",
    "replicas": "between HSDP's replicas, likewise",
    "within_nodes": "of the gradients' hop within a node, likewise",
}
_KEEP_STATE = ("--error-feedback", "--weight-differences", "--rounding", "--stochastic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fp8comm run [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.formatter_class = argparse.HelpFormatter
    parser.allow_abbrev = False  # Or a script's own --t would be taken for an ambiguous option.
    add = parser.add_argument
    for name, text in _FORMATS.items():
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=_format, default=argparse.SUPPRESS, metavar="FORMAT", help=text)
    add("--trial", action="store_true", help="time stock against quantized steps")
    add("--trial-steps", type=_steps, metavar="N", help=f"a trial of N steps, not {DEFAULT_STEPS}")
    add(*_KEEP_STATE, action=_Refused, nargs="?", help=argparse.SUPPRESS)
    add("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    add("line", action=_Line, nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    """Whatever the script raises passes through, `SystemExit` too."""
    formats = {name: value for name, value in vars(args).items() if name in _FORMATS}
    models = Models(formats, args.trial_steps or (DEFAULT_STEPS if args.trial else None))
    models.watch()
    try:
        script.execute(args.line[0], args.line[1:], args.is_module)
    finally:
        models.report()


def _format(text: str) -> str | None:
    if text.lower() in ("stock", "none"):
        return None
    if text != "auto":
        options.format_name(text)
    return text


def _steps(text: str) -> int:
    try:
        check_steps(steps := options.positive(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return steps


class _Refused(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None):  # type: ignore[no-untyped-def]
        parser.error(
            f"{option_string} keeps state, which an unchanged script would not save. Call "
            "fp8comm.register(model, ...) in the script, and hooks.save() with its checkpoints"
        )


class _Line(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None):  # type: ignore[no-untyped-def]
        namespace.line = line = values[1:] if values[:1] == ["--"] else values
        if not line:
            parser.error("name a script, or -m and a module")
        if not namespace.is_module and not os.path.exists(line[0]):
            parser.error(f"there is no script {line[0]!r}; for a module, put -m before it")
