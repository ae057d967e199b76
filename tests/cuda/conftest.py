import os

import torch

collect_ignore = []
if "FP8COMM_SHIM" not in os.environ:
    collect_ignore.append("emulated")  # test_shim.py runs these in a process of their own.
if not torch.cuda.is_available():
    collect_ignore.append("device")
