"""`python -m nasc_kernels.bench` is `nasc-bench`."""

import sys

from nasc_kernels.bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
