"""python analysis/make_tables.py [FOLDER_OR_CSV ...]: the same as `python -m cl_sweep tables`."""

import sys

from cl_sweep.cli import main

if __name__ == "__main__":
    sys.exit(main(["tables", *sys.argv[1:]]))
