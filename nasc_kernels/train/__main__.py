import sys

from nasc_kernels.train.cli import main

sys.exit(main())
