"""`cnaps evaluate` as a script, for torchrun."""

import sys

from cnaps.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
