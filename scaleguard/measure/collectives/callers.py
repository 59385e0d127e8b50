"""Tells where a collective comes from and what it is for, from the call stack and from autograd."""

import os
import sys
from functools import lru_cache
from inspect import CO_VARARGS
from types import CodeType, FrameType

import torch

from ...records.steps import Purpose
from ...records.wording import printable
from ..core.recorder import graph_task
from ..stacks.frames import is_own, module_of

GRADIENTS, BUFFERS = "the gradient all-reduce", "DDP's buffer broadcast"
# An all-reduce no larger than this carries a loss or a counter, not gradients.
SCALARS_BYTES = 64

DDP, USER = "DistributedDataParallel", "user"
# These libraries shard the weights, the gradients or the optimizer's state.
_SHARDERS = FSDP, SHARDED_OPTIMIZER, DEEPSPEED = "FSDP", "ZeroRedundancyOptimizer", "DeepSpeed"
# These split the model's own work over ranks.
_SPLITTERS = DTENSOR, COMPILED, PIPELINE, LAYER = (
    "DTensor",
    "a compiled graph",
    "the pipeline",
    "a split layer",
)
AVERAGER, SAVER = "the model averager", "torch.distributed.checkpoint"
_PASS = "pass"
# By the start of a module's name, with Lightning's packages all spelled "lightning". The first match counts.
_MODULES = (
    ("torch.distributed.fsdp", FSDP),
    ("torch.distributed._composable.fsdp", FSDP),
    ("deepspeed.comm", _PASS),
    ("deepspeed.utils", _PASS),
    ("deepspeed.runtime.pipe", PIPELINE),
    *((f"deepspeed.{name}", LAYER) for name in ("moe", "sequence", "module_inject")),
    ("deepspeed.", DEEPSPEED),
    ("torch.distributed.pipelining", PIPELINE),
    ("torch.distributed.tensor", DTENSOR),
    ("torch.distributed._tensor", DTENSOR),
    *((name, COMPILED) for name in ("torch._inductor", "torch._functorch._aot_autograd", "<eval_with_key")),
    ("torch.distributed.algorithms.model_averaging", AVERAGER),
    ("torch.distributed.optim", SHARDED_OPTIMIZER),
    (SAVER, SAVER),
    ("torch.distributed.algorithms.join", "Join"),
    ("torch.nn.modules._functions", "SyncBatchNorm"),
    ("torch.nn.parallel", DDP),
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
)
_BOOKKEEPING = {"Lightning", "the Trainer", "Accelerate", "Join", DDP}
MAX_DEPTH = 40
MAX_CACHED = 4096

_kinds: dict[int, tuple[CodeType, str]] = {}  # by id: hashing a code object reads all of it


_autograd_node = getattr(torch._C, "_current_autograd_node", lambda: None)


class Callers:
    def __init__(self) -> None:
        self.gradients_are_fresh = False  # Backward has begun, and no optimizer has used its result.
        self.averages_weights = self._library_reduces = False
        self._reducing_source = ""

    def describe(self, operation: str, size: int, are_counts: bool, is_aside: bool) -> tuple[str, int]:
        """The collective's source, and its `Purpose`."""
        kind, source = caller_of(operation)
        in_backward = graph_task is not None and graph_task() >= 0
        node = _autograd_node() if in_backward else None
        # Hooks on a parameter run in the node that stores its gradient, and final callbacks in none.
        has_gradients = in_backward and (node is None or type(node).__name__ == "AccumulateGrad")
        if kind is SAVER:
            return source, Purpose.SAVING
        if operation in ("send", "recv") and not is_aside:
            return source, Purpose.STAGES
        if kind is AVERAGER:  # Under local SGD, this takes the place of the gradients' reduction.
            self.averages_weights = True
            return source, Purpose.GRADIENTS
        if kind in _SHARDERS:
            if operation == "barrier" or (operation == "all_reduce" and size <= SCALARS_BYTES):
                return f"{kind}'s bookkeeping", Purpose.TRAINER
            gathers = operation in ("all_gather", "broadcast")
            self._library_reduces |= not gathers
            return source, Purpose.PARAMETERS if gathers else Purpose.GRADIENTS
        if has_gradients:
            self._library_reduces = True
            return (
                ("DDP's map of used parameters", Purpose.TRAINER)
                if are_counts
                else (GRADIENTS, Purpose.GRADIENTS)
            )
        if kind is DDP and operation == "broadcast":
            return BUFFERS, Purpose.EXTRA
        if kind in _BOOKKEEPING:
            return source, Purpose.TRAINER
        if is_aside or not (kind is USER or kind in _SPLITTERS):
            return source, Purpose.EXTRA
        if operation == "all_to_all" and kind is not DTENSOR:
            return source, Purpose.EXPERTS
        if kind is not USER or in_backward:
            return source, Purpose.ACTIVATIONS
        by_hand = operation == "all_reduce" and self.gradients_are_fresh and not self._library_reduces
        if by_hand and (size > SCALARS_BYTES or source == self._reducing_source):
            self._reducing_source = source
            return source, Purpose.GRADIENTS
        return source, Purpose.EXTRA


def caller_of(operation: str) -> tuple[str, str]:
    """The library that is calling `operation`, or `USER`, and the name of that source."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(MAX_DEPTH):
        if frame is None:
            break
        code = frame.f_code
        known = _kinds.get(id(code))
        if known is None:
            if len(_kinds) >= MAX_CACHED:
                _kinds.clear()
            known = _kinds[id(code)] = code, _kind(frame)
        if known[1] is not _PASS:
            return known[1], _source(operation, known[1], code.co_name, code.co_filename)
        frame = frame.f_back
    return USER, operation


def _kind(frame: FrameType) -> str:
    code = frame.f_code
    module = code.co_filename if code.co_filename.startswith("<eval_with_key") else module_of(frame)
    for package in ("lightning.pytorch.", "pytorch_lightning."):
        module = module.replace(package, "lightning.")
    # A library's decorator only passes the call on, whichever library it comes from.
    is_decorator = code.co_freevars and code.co_flags & CO_VARARGS and not is_own(frame)
    otherwise = _PASS if is_decorator or module == "contextlib" else USER
    return next((kind for start, kind in _MODULES if module.startswith(start)), otherwise)


@lru_cache(MAX_CACHED)
def _source(operation: str, kind: str, function: str, file: str) -> str:
    if kind is USER:
        return printable(f"{operation} in {function} ({os.path.basename(file)})")
    return f"{kind}'s {operation}" if kind in (*_SHARDERS, *_SPLITTERS, *_BOOKKEEPING, SAVER) else kind
