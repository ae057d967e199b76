"""The `fp8comm` command: `run`, `doctor` and the benchmarks."""

from fp8comm.cli.command import main
