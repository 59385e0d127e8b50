"""Reads the details of DDP that no collective shows: its buckets, its copying and its unused parameters."""

import os
import statistics
import weakref
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...jobs_errors import reraise_if_the_jobs
from ..core.instrument import Instrument, Rank
from ..core.passive import tensors_of
from ..core.wrapping import Function
from ..facts.model import gradient_bytes
from ..gpu.properties import copy_bytes_per_s
from ..step.buckets import gradient_nodes
from .calls import IN_PYTHON, Collectives

# DDP times its first ten iterations and then each hundredth; its buckets are final from the third.
EARLY_READINGS, READING_INTERVAL = range(4, 11), 1000
# The graph is searched for unused parameters in this many reductions, and then at this interval.
EARLY_SEARCHES, SEARCH_INTERVAL = 20, 97
# These make the host wait for NCCL.
BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class Ddp(Instrument):
    needs_every_step = True

    def __init__(self, rank: Rank, collectives: Collectives) -> None:
        super().__init__(rank)
        self._collectives, clock = collectives, rank.recorder.device
        self._wrappers: dict[int, tuple[weakref.ref[Any], int]] = {}  # by id, with their gradients' bytes
        self._armed: dict[int, None] = {}  # those called since the last backward, outside no_sync
        self._counters: dict[str, Any] = {}
        self.reductions = 0
        self._overlaps: deque[float] = deque(maxlen=len(EARLY_READINGS))
        self._copy_bytes_per_s = (
            copy_bytes_per_s(clock.cuda.get_device_properties(clock.index)) if clock else 0
        )
        self._waits_on_device = rank.facts.latest.backend == "nccl" and not any(
            os.environ.get(name, "").lower().startswith(("1", "y", "t")) for name in BLOCKING_WAIT
        )

    def install(self) -> None:
        self.patches.require(DistributedDataParallel, "_pre_forward", self._pre_forward)

    def wrappers(self) -> list[torch.nn.Module]:
        """The DDP modules that have been called."""
        return [module for ref, _ in self._wrappers.values() if (module := ref()) is not None]

    def backward_begins(self, tensors: Any) -> None:
        """Searches the autograd graph for unused parameters.

        DDP's own map of used parameters is private, and on a GPU reading it would synchronise.
        """
        is_due = self.reductions < EARLY_SEARCHES or self.reductions % SEARCH_INTERVAL == 0
        if not is_due or self._counters.get("unused_parameters") or self.recorder.backward_depth > 1:
            return
        searching = [one for one in self._armed_modules() if one.find_unused_parameters]
        if searching and (nodes := gradient_nodes(tensors)):
            reached = {id(node.variable) for node in nodes}
            self._counters = self._counters | {
                "unused_parameters": any(_has_unused(module, reached) for module in searching)
            }

    def backward_ends(self) -> None:
        if self.recorder.backward_depth or not (modules := self._armed_modules()):
            return
        module, self._armed = modules[-1], {}
        # No hook comes between DDP's wait for a bucket and its copying of that bucket's gradients.
        if call := self._collectives.reduction:
            # The search for unused parameters can make the host wait for the device.
            call.only_launches = self._waits_on_device and not module.find_unused_parameters
            if self._copy_bytes_per_s and not module.gradient_as_bucket_view:
                call.copies_s = self._wrappers[id(module)][1] / self._copy_bytes_per_s
        self.reductions += 1
        if self.reductions in EARLY_READINGS or self.reductions % READING_INTERVAL == 2:
            self._read_buckets(module)

    def counters(self) -> dict[str, Any]:
        return self._counters

    def _armed_modules(self) -> list[Any]:
        return [module for key in self._armed if (module := self._wrappers[key][0]()) is not None]

    def _pre_forward(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            known = self._wrappers.get(id(module))
            if known is None or known[0]() is not module:
                self._wrappers[id(module)] = weakref.ref(module), gradient_bytes(tensors_of(module))
                self.rank.facts.add_model(module)
                if type(module.process_group) is not dist.ProcessGroup:
                    self.rank.facts.cannot_measure(IN_PYTHON, "comm")
            if module.require_backward_grad_sync and torch.is_grad_enabled():
                self._armed[id(module)] = None
        except Exception as error:
            self.recorder.fail(error)
        return original(module, *args, **kwargs)

    def _read_buckets(self, module: Any) -> None:
        found: dict[str, Any] = {"overlap_ms": None}
        try:
            data = module._get_ddp_logging_data()
            sizes = data.get("rebuilt_bucket_sizes") or data["bucket_sizes"]
            found["bucket_bytes"] = tuple(int(size) for size in str(sizes).split(","))
            if self.reductions >= EARLY_READINGS.start:
                self._overlaps.append(data["backward_compute_comm_overlap_time"] / 1e6)
                found["overlap_ms"] = max(statistics.median(self._overlaps), 0.0)
        except Exception as error:  # The report then calls the bandwidth an upper bound.
            reraise_if_the_jobs(error)
        self._counters = self._counters | found


def bucketed_bytes(module: Any) -> int | None:
    """The size of the parameters that required gradients when DDP wrapped them, if DDP tells it."""
    try:
        return int(module._get_ddp_logging_data()["total_parameter_size_bytes"])
    except Exception as error:
        reraise_if_the_jobs(error)
        return None


def _has_unused(module: Any, reached: set[int]) -> bool:
    """Whether any parameter is unused.

    One frozen after the wrapping counts, as it is still in the buckets.
    """
    parameters, in_buckets = tensors_of(module), bucketed_bytes(module)
    used = gradient_bytes(one for one in parameters if id(one) in reached)
    # If DDP does not give the size, assume unused ones, so that the user is not told to turn the search off.
    return in_buckets is None or used < max(in_buckets, gradient_bytes(parameters))
