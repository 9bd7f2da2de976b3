"""The same as `detlib calibrate`; see --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # This checkout's detlib is used.
    from detlib.cli import main

    sys.exit(main(["calibrate", *sys.argv[1:]]))
