import sys

from fp8comm.cli import main

sys.exit(main())
