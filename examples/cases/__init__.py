"""Five ways in which real jobs failed to scale, as near as a CPU allows. docs/cases.md shows their output."""

import os

# torch would warn at each connection that the made-up hosts have no name server.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
