"""What the fork server imports once, so that the ranks need not. It would double the work of a short job."""

import contextlib
import gc
import importlib
import os

LIBRARIES = (
    "pytest",
    "tabulate",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch.distributed.checkpoint",
    "torch.distributed.pipelining",
    "lightning.pytorch",
    "pytorch_lightning",
    "ignite.engine",
    "ignite.handlers",
)

os.environ["OMP_NUM_THREADS"] = "1"
for name in LIBRARIES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
for name in ("live.session", "integrations.plain", "integrations.guard", "present.terminal"):
    importlib.import_module(f"scaleguard.{name}")
importlib.import_module("scaleguard.diagnose.catalogue").reference()  # This imports every rule.
# Without this, the first full garbage collection in each rank would copy every page of those imports.
gc.freeze()
