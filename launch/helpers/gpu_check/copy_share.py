"""Fails if a kernel fell short of a share of a copy's bandwidth, in `bench kernels`' results.

usage: copy_share.py SHARE RESULTS.json...
"""

import json
import sys
from pathlib import Path


def main(least: float, paths: list[Path]) -> int:
    shares = []
    for path in paths:
        if not path.exists():
            print(f"no results of the stage {path.stem}, which has to pass first")
            return 1
        for row in json.loads(path.read_text(encoding="utf-8"))["results"]:
            name = f"{row['kernel']} {row['format']} in {path.stem}"
            shares.append((row["share_of_copy_bandwidth"], name))
    short = sorted(row for row in shares if not row[0] >= least)
    for share, name in short:
        print(f"{share:.1%} {name}")
    share, name = min(shares)
    print(f"{len(short)} of {len(shares)} are below {least:.0%}; the lowest is {share:.1%}, {name}")
    return 1 if short else 0


sys.exit(main(float(sys.argv[1]), list(map(Path, sys.argv[2:]))))
