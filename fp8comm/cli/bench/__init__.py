"""The benchmarks behind `fp8comm bench`."""
