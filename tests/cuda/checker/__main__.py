"""Runs a script under the checker: `python -m tests.cuda.checker SCRIPT [ARGUMENT ...]`."""

import os
import runpy
import sys

from tests.cuda import checker

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
with checker.checking(), checker.operations() as operations:
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
sys.stderr.write(f"The stream checker found no fault in {len(operations)} NCCL operations.\n")
