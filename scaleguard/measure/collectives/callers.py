"""Names the source of a collective from the call stack."""

import os
import sys
from functools import lru_cache
from types import CodeType, FrameType

from ...records.steps import Purpose
from ...records.wording import printable

FSDP, SHARDED_OPTIMIZER, USER = "FSDP", "ZeroRedundancyOptimizer", "user"
_PASS = "pass"
# By the start of a module's name, with Lightning's packages all spelled "lightning". The first match counts.
_MODULES = (
    ("torch.distributed.fsdp", FSDP),
    ("torch.distributed._composable.fsdp", FSDP),
    ("torch.distributed.optim", SHARDED_OPTIMIZER),
    ("torch.distributed.checkpoint", "torch.distributed.checkpoint"),
    ("torch.distributed.algorithms.join", "Join"),
    ("torch.nn.modules._functions", "SyncBatchNorm"),
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torchmetrics", "a torchmetrics metric"),
    ("ignite.metrics", "an Ignite metric"),
    ("lightning.trainer.connectors.logger_connector", "self.log(sync_dist=True)"),
    ("lightning.loops", "Lightning"),
    ("lightning.callbacks", "Lightning"),
    ("lightning.trainer", "Lightning"),
    ("transformers.trainer", "the Trainer"),
    ("accelerate.data_loader", "Accelerate"),
    *(
        (name, _PASS)
        for name in ("accelerate.", "torch.", "lightning", "ignite.distributed", "horovod.", "scaleguard.")
    ),
    *((name, _PASS) for name in ("contextlib", "functools")),
)
_BOOKKEEPING = {
    "Lightning",
    "the Trainer",
    "Accelerate",
    "Join",
    "DistributedDataParallel",
    "torch.distributed.checkpoint",
}
MAX_DEPTH = 40
MAX_CACHED = 4096

_kinds: dict[int, tuple[CodeType, str]] = {}  # by id: hashing a code object reads all of it


def source_of(operation: str) -> tuple[str, int, bool]:
    """The name of the code that is calling `operation`, its Purpose, and whether it is the user's own."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(MAX_DEPTH):
        if frame is None:
            break
        code = frame.f_code
        known = _kinds.get(id(code))
        if known is None:
            if len(_kinds) >= MAX_CACHED:
                _kinds.clear()
            known = _kinds[id(code)] = code, _kind(str(frame.f_globals.get("__name__")))
        if known[1] is not _PASS:
            return _source(operation, known[1], code.co_name, code.co_filename)
        frame = frame.f_back
    return operation, Purpose.EXTRA, True


def _kind(module: str) -> str:
    for package in ("lightning.pytorch.", "pytorch_lightning."):
        module = module.replace(package, "lightning.")
    return next((kind for start, kind in _MODULES if module.startswith(start)), USER)


@lru_cache(MAX_CACHED)
def _source(operation: str, kind: str, function: str, file: str) -> tuple[str, int, bool]:
    if kind is USER:
        return printable(f"{operation} in {function} ({os.path.basename(file)})"), Purpose.EXTRA, True
    if kind in (FSDP, SHARDED_OPTIMIZER):
        purpose = Purpose.GRADIENTS if "reduce" in operation else Purpose.PARAMETERS
        return f"{kind}'s {operation}", purpose, False
    if kind in _BOOKKEEPING:
        return f"{kind}'s {operation}", Purpose.TRAINER, False
    return kind, Purpose.EXTRA, False
