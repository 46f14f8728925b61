import sys

from nasc_kernels.train.predict.cli import main

sys.exit(main())
