"""The name of the program that trains."""

import os
import sys

from ...records.wording import printable


def script_name() -> str:
    folder, name = os.path.split(sys.argv[0] if sys.argv else "")
    return printable(os.path.basename(folder) if name == "__main__.py" else name)
