"""The fixes by hand that a job is run with, and a stopwatch that knows nothing of ScaleGuard."""

import json
import os
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
EPOCHS = 1000
fixed = json.loads(os.environ.get("TUNING_FIX", "{}")).get
_times = []


def _updated(*_):
    first, count, path = json.loads(os.environ["TUNING_STOPWATCH"])
    _times.append(time.perf_counter())
    if len(_times) == first + count:
        if RANK == 0:
            Path(path).write_text(str((_times[-1] - _times[first - 1]) / count))
        sys.exit(0)


if "TUNING_STOPWATCH" in os.environ:
    register_optimizer_step_post_hook(_updated)
