"""`python -m fastloader`."""

import sys

from fastloader.cli import main

if __name__ == "__main__":
    sys.exit(main())
