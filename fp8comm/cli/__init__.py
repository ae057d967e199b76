"""The `fp8comm` command: `doctor` and the benchmarks."""

from fp8comm.cli.command import main
