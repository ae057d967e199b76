"""`python -m builder PURPOSE` builds the checkout's module in place, unless it will do as it is.

PURPOSE decides on the GPUs to compile for, where FP8COMM_CUDA and FP8COMM_CUDA_ARCHS do not:

  install   those that `pip install` would take
  run       this machine's, so perhaps none
  test      this machine's, or else sm_90, whose machine code the tests read
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools.errors import BaseError

from builder import architectures, objects
from builder.toolkit import Toolkit

MODULE = Path("fp8comm", "_C" + sysconfig.get_config_var("EXT_SUFFIX"))
RECORD = Path("build", f"{MODULE.name}.json")


def main(purpose: str) -> int:
    is_chosen = os.environ.get("FP8COMM_CUDA") == "0" or bool(os.environ.get("FP8COMM_CUDA_ARCHS"))
    if purpose != "install" and not is_chosen:
        os.environ.pop("TORCH_CUDA_ARCH_LIST", None)  # Images set it to every GPU there is.
        if not architectures.visible_gpus():
            needs_cuda = purpose == "test" or os.environ.get("FP8COMM_CUDA")
            os.environ.update({"FP8COMM_CUDA_ARCHS": "90"} if needs_cuda else {"FP8COMM_CUDA": "0"})
    toolkit = Toolkit.find()
    wanted = architectures.choose(toolkit.architectures).architectures if toolkit else []

    built = built_architectures()
    # A build for more GPUs stays, so that compute nodes keep what their login node made.
    is_enough = built is not None and all(architectures.serves(built, gpu) for gpu in wanted)
    if built == wanted or (is_enough and not is_chosen):
        return 0
    sources = digest_of_sources()
    if status := subprocess.call([sys.executable, "setup.py", "-q", "build_ext", "--inplace"]):
        return status
    record = {"sources": sources, "module": objects.digest([MODULE]), "architectures": wanted}
    RECORD.write_text(json.dumps(record))
    return 0


def built_architectures() -> list[int] | None:
    """None unless this command built the module that is there, from the sources that are there."""
    try:
        record, module = json.loads(RECORD.read_text()), objects.digest([MODULE])
    except (OSError, ValueError):
        return None
    is_current = (record["sources"], record["module"]) == (digest_of_sources(), module)
    return record["architectures"] if is_current else None


def digest_of_sources() -> str:
    paths = [Path("setup.py"), *Path("builder").glob("*.py"), *Path("csrc").rglob("*")]
    return objects.digest(sorted(filter(Path.is_file, paths)))


if sys.argv[1:] not in (["install"], ["run"], ["test"]):
    sys.exit(__doc__)
try:
    sys.exit(main(sys.argv[1]))
except BaseError as error:
    sys.exit(f"error: {error}")
