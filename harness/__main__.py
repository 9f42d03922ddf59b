"""`python -m harness` is `pto-harness`."""

import sys

from harness.cli import main

sys.exit(main())
