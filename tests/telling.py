"""Picks the one-process tests that say most about a GPU's kernels in half a minute."""

FIRST_FORMAT = "int8_cubic"
"""The default format, which most users depend on."""
PARITY = "tests/unit/kernels/test_parity.py::test_native_writes_the_bytes_of_the_reference"
SOURCES = (
    PARITY,
    "tests/cuda/device/",
    "tests/cuda/test_geometry.py",
    "tests/unit/kernels/test_parity.py",
    "tests/unit/kernels/",
)
"""How the tests' ids start, the most telling first."""
TOO_LONG = ("test_bench", "test_large.py", "test_properties.py", "reduce_overhead")


def most_telling(tests: list[str]) -> list[str]:
    """Of these ids: every kernel's bytes in every format, and one case of each other kernel test.

    That case is in the default format if the test has such a one, and those cases come first.
    """
    cases: dict[str, list[str]] = {}
    for test in tests:
        if test.startswith(SOURCES) and not any(word in test for word in TOO_LONG):
            cases.setdefault(test.partition("[")[0], []).append(test)
    chosen = cases.pop(PARITY, [])
    for group in cases.values():
        # The last case, since lists of shapes and sizes start with the trivial ones. A format's
        # options are in parentheses.
        chosen.append(max(group[::-1], key=lambda test: (FIRST_FORMAT in test, "(" not in test)))

    def place(test: str) -> tuple[bool, int]:
        source = next(index for index, start in enumerate(SOURCES) if test.startswith(start))
        return FIRST_FORMAT not in test, source

    return sorted(chosen, key=place)
