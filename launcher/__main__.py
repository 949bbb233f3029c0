"""`python -m launcher`, and so `torchrun -m launcher`."""

import sys

from launcher.cli.main import main

sys.exit(main())
