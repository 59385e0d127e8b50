"""Five reported scaling problems, rebuilt on CPUs with planted faults. See docs/reference/accuracy.md."""

import os

# torch would warn at each connection that the made-up hosts have no name server.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
