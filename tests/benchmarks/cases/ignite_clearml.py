"""An Ignite job with DataParallel and ClearML is slow.

ClearML is the real SDK, offline. The job logs a histogram of each weight on every step.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers.clearml_logger import ClearMLLogger, WeightsHistHandler
from torch import nn

from .jobs import OnAGpu, digits, make_trainer
from .rig import gain, scaleguard, train

BATCH = 64
FIXED_MS, SAMPLE_MS = 10, 0.5  # a GPU needs more than half as long for half a batch


def attach_clearml(trainer: Engine, model: nn.Module, every: int) -> None:
    from clearml import Task

    # Finding the repository would make ClearML look for updates over the network.
    quiet = {"auto_resource_monitoring": False, "auto_connect_frameworks": {"detect_repository": False}}
    Task.init("cases", "digits", **quiet)
    ClearMLLogger().attach(trainer, WeightsHistHandler(model), Events.ITERATION_COMPLETED(every=every))


def job(batch_size: int = BATCH, data_parallel: bool = False, log_every: int = 50) -> None:
    model = OnAGpu(gradient_bytes=4e6, step_ms=FIXED_MS + SAMPLE_MS * batch_size, layers=4)
    trainer = make_trainer(nn.DataParallel(model, device_ids=[0]) if data_parallel else model)
    if not int(os.environ.get("RANK", 0)):
        attach_clearml(trainer, model, log_every)
    trainer.run(digits(batch_size), max_epochs=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        # No GPU, no server, and none of your own ClearML settings.
        for name in [name for name in os.environ if name.startswith(("CLEARML_", "TRAINS_"))]:
            del os.environ[name]
        os.environ.update(HOME=home, CLEARML_OFFLINE_MODE="1", CUDA_VISIBLE_DEVICES="")
        Path(home, "clearml.conf").write_text("sdk.development.report_use_subprocess: false\n")
        slow = train("One process", partial(job, data_parallel=True, log_every=1), 1)
        fixed = train("The fix: no wrapper, and a log every 50 steps", job, 1)
        weak = train("Two ranks, each with the same batch", job, 2)
        strong = train("Two ranks that share the batch", partial(job, BATCH // 2), 2)
    scaleguard("compare", fixed.run_dir, weak.run_dir)
    scaleguard("compare", fixed.run_dir, strong.run_dir)
    print()
    gain("the fix", slow, fixed)
