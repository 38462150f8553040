"""Makes `python -m llgrad` the `llgrad` command."""

import sys

from llgrad.cli import main

if __name__ == "__main__":
    sys.exit(main())
