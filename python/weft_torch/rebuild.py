"""Compiles the installed package for the installed PyTorch: ``python -m weft_torch.rebuild``."""

import subprocess
import sys

from ._build import PACKAGE, build

if __name__ == "__main__":
    try:
        print(build(PACKAGE))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"weft: cannot compile the extension: {error}\nIt needs a C++20 compiler (set CXX to"
            f" choose one), Python's headers, and the right to write to {PACKAGE}"
        )
