"""What the fork server imports once, so that the ranks need not."""

import contextlib
import gc
import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"
for name in ("torch._dynamo", "lightning.pytorch", "pytorch_lightning", "ignite.engine", "ignite.handlers"):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
for name in ("live.session", "integrations.plain", "integrations.guard"):
    importlib.import_module(f"scaleguard.{name}")
# Without this, the first full garbage collection in each rank would copy every page of those imports.
gc.freeze()
