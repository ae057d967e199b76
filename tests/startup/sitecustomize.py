"""launch/test.sh puts this folder on PYTHONPATH, so every Python that the tests start runs this."""

import gc

# With the usual 700, collecting garbage takes a third of the time of importing torch.
gc.set_threshold(50_000)
