"""`python traced.py FILE ARGUMENT...` is `python ARGUMENT...`, with a traceback to FILE on SIGURG.

Other programs ignore that signal, so it can be sent to a whole process group. The handler is
native, and so also works while a thread is stuck in CUDA or NCCL.
"""

import faulthandler
import os
import runpy
import signal
import sys

faulthandler.enable()
faulthandler.register(signal.SIGURG, os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT))
target, *arguments = sys.argv[2:]
if target in ("-c", "-m"):
    sys.argv, sys.path[0] = arguments, os.getcwd()
else:
    sys.argv, sys.path[0] = [target, *arguments], os.path.dirname(os.path.abspath(target))

if target == "-c":
    exec(arguments[0], {"__name__": "__main__"})
elif target == "-m":
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(target, run_name="__main__")
