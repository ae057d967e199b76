"""Parse the command line, and run the command that it names."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from fp8comm import __version__
from fp8comm.cli import doctor, run
from fp8comm.cli.bench.report import WrongResult

_BENCHMARKS = """kernels collectives estimate traffic memory plans overlap auto fsdp ddp activations
weights push"""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for a fault or a wrong result, or 2 for bad settings."""
    args = _parser().parse_args(argv)
    if args.command is run:  # The script's errors and exit status are its own.
        run.run(args)
        return 0
    try:
        return args.command.run(args) or 0
    except (ValueError, WrongResult) as error:
        print(f"fp8comm: {error}", file=sys.stderr)
        return 1 if isinstance(error, WrongResult) else 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fp8comm",
        description="Run a script, or check and measure an installation. On several ranks: "
        "torchrun --nproc-per-node 2 -m fp8comm ...",
    )
    parser.add_argument("--version", action="version", version=f"fp8comm {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add(commands, run)
    _add(commands, doctor)
    bench = commands.add_parser("bench", help="Measure speed, bytes and memory.")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    for name in _BENCHMARKS.split():
        _add(benchmarks, importlib.import_module(f"fp8comm.cli.bench.{name}"))
    return parser


def _add(commands: argparse._SubParsersAction, module: ModuleType) -> None:
    """A command is a module with `add_arguments`, and a `run` that may return an exit status."""
    name, text = module.__name__.rpartition(".")[2], module.__doc__ or ""
    parser = commands.add_parser(name, help=text.partition("\n")[0], description=text)
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    module.add_arguments(parser)
    parser.set_defaults(command=module)
