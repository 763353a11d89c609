"""`python -m esvo_py` is the `esvo` command."""

import sys

from esvo_py.cli.main import main

sys.exit(main())
