"""Takes checksums of a few parameters between steps, after the same updates on every rank."""

import math
import operator
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...jobs_errors import is_kernel_fault
from ...records.phases import OTHER
from ...records.steps import Array, Flag, label_of
from ...records.weights import CHECKSUM, Look, Weight
from ...records.wording import printable
from ..collectives.calls import Collectives
from ..collectives.ddp import Ddp
from ..core.instrument import Instrument, Rank
from ..core.memory import local_part
from ..core.passive import attribute, unobserved
from ..gpu.clock import DeviceClock
from .parameters import Optimizers
from .replicas import Holders, ReplicaGroups
from .stillness import Stillness, Suspicion, suspicion
from .values import MAX_TENSORS, VALUES, Values

# The first updates all have a look. The pause then grows with their number, up to the longest.
AGE_PER_PAUSE, LONGEST_PAUSE = 8, 128
# A look reads at least this many parameters, and more if it would take over so many looks to read them all.
MIN_TENSORS, LOOKS_FOR_ALL = 32, 8
# Devices of different kinds round differently, which moves replicas apart by less than this share.
ROUNDING = 1e-4
# A fused optimizer also steps when the loss scaler skips the update, and a scale can be halved this often.
MAX_HALVINGS = 128
MAX_UNSENT = 256
# The checksum is a weighted sum, so that it also shows how far apart two sets of values are.
_FACTORS = list(map(math.cos, range(VALUES)))
# The checksum of larger values would not fit into its 32 bits.
MAX_SIZE = 1e30


@dataclass(frozen=True)
class _Read:
    key: str
    id: int
    precision: float
    is_optimized: bool
    holders: Holders | None
    weight: Weight | None


@dataclass(frozen=True)
class _Asked:
    moment: tuple[int, int]
    step: int
    updates: int  # since the look before
    rate: float | None
    suspect: Suspicion | None
    reads: list[_Read]
    without_values: dict[str, bool | None]  # as for `Stillness.add`


class WeightLooks(Instrument):
    """Between looks it holds no tensor, model or optimizer."""

    def __init__(
        self,
        rank: Rank,
        device: torch.device,
        clock: DeviceClock | None,
        ddp: Ddp | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        super().__init__(rank)
        self.unsent: deque[Look] = deque(maxlen=MAX_UNSENT)  # for the background thread
        self._ddp, self._groups = ddp, ReplicaGroups(rank, ddp, collectives)
        self._values: Values[_Asked] = Values(device, clock)
        self._optimizers, self._stillness = Optimizers(), Stillness()
        # An update counts for the schedule once its gradients are reduced or an optimizer has used them.
        self._moment = self._reductions = self._epoch = self._epoch_began = self._looks = 0
        self._due: float = 0
        self._updates = self._scaled_updates = 0
        self._has_gradients: bool | None = None  # It is None until a backward pass has been seen.
        self._may_be_skipped = False
        self._sums: dict[int, float] = {}
        self._trained: set[int] = set()
        self._described: dict[int, Weight] = {}

    def backward_begins(self, tensors: Any) -> None:
        if self.recorder.held is None:
            self._has_gradients = True
            self._attempt(self._optimizers.search, tensors)

    def optimizer_steps(self, optimizer: Any) -> None:
        """A closure makes its gradients only after this, and some optimizers drop them as they step."""
        self._may_be_skipped = attribute(optimizer, "found_inf") is not None
        self.optimizer_stepped(optimizer)

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self.recorder.held is None:
            self._optimizers.add(optimizer)
            if self._moment + 1 >= self._due:
                self._attempt(self._optimizers.note_gradients, optimizer)

    def step_ends(self) -> None:
        has_updated = bool(self.recorder.flags & Flag.UPDATED)
        reductions = self._ddp.reductions if self._ddp else 0
        if reductions != self._reductions or (has_updated and self._has_gradients is not False):
            self._moment, self._reductions = self._moment + 1, reductions
            self._has_gradients = self._has_gradients and False
        if has_updated:
            self._scaled_updates += self._may_be_skipped
            self._updates += not self._may_be_skipped or self._scaled_updates > MAX_HALVINGS

    def step_begins(self, batch: Any) -> None:
        if self._epoch != self.recorder.epochs:
            self._epoch, self._epoch_began = self.recorder.epochs, self._moment
        if self._moment >= self._due:
            self._due = self._moment + min(max(self._moment // AGE_PER_PAUSE, 1), LONGEST_PAUSE)
            self.recorder.within(OTHER, self._attempt, self._look)
        elif self._values.is_waiting:
            self._attempt(self._take_arrived)

    def counters(self) -> dict[str, Any]:
        stillness = self._stillness
        return {
            "stale": stillness.result,
            "weights_move": stillness.moves,
            "local_sgd": self._groups.local_sgd,
        }

    def close(self) -> None:
        self._due = math.inf
        self._values.close()

    def _attempt(self, action: Any, *args: Any) -> None:
        try:
            if self._due < math.inf:
                with unobserved():
                    action(*args)
        except Exception as error:
            if is_kernel_fault(error):
                raise
            self.close()
            self._stillness = Stillness()
            self.rank.warn("stopped looking at the weights", error)

    def _look(self) -> None:
        optimizers, models = self._optimizers, self._groups.models()
        parameters = optimizers.parameters(models)
        if optimizers.reached and self._groups.find_wrappers(optimizers.reached):
            parameters = optimizers.parameters(models := self._groups.models())
        at_once = min(max(MIN_TENSORS, -(-len(parameters) // LOOKS_FOR_ALL)), MAX_TENSORS)
        turns = max(-(-len(parameters) // at_once), 1)
        chosen, self._looks = parameters[self._looks % turns :: turns], self._looks + 1
        tensors, reads, without_values = [], [], dict[str, bool | None]()
        for one, holders in zip(chosen, self._groups.of(models, chosen), strict=True):
            tensor = local_part(one.tensor)
            if not self._values.can_read(tensor) or not tensor.numel():
                is_empty_shard = tensor is not None and tensor is not one.tensor and not tensor.numel()
                without_values[one.key] = False if is_empty_shard else None
                continue
            is_weight = one.in_model or id(one.tensor) in optimizers.reached
            is_optimized = one.is_held or (bool(optimizers.copies) and one.tensor.requires_grad)
            weight = Weight(printable(one.name), tensor.nbytes, holders.place) if holders else None
            label, precision = label_of(f"{one.key} {list(tensor.shape)}"), torch.finfo(tensor.dtype).eps
            reads.append(
                _Read(one.key, label, precision, is_optimized, holders if is_weight else None, weight)
            )
            tensors.append(tensor)
        moment, suspect = (self._moment, self._epoch_began), suspicion(parameters, optimizers)
        step, rate = self.recorder.steps - 1, optimizers.rate
        self._values.ask(tensors, _Asked(moment, step, self._updates, rate, suspect, reads, without_values))
        self._updates, optimizers.with_gradients = 0, set()
        self._take_arrived()

    def _take_arrived(self) -> None:
        for asked, values in self._values.arrived():
            moved = dict(asked.without_values)
            by_group: dict[int, list[tuple[_Read, float, float]]] = {}
            for read, own in zip(asked.reads, values, strict=True):
                checksum, size = _checksum(own)
                if not size < math.inf:
                    moved[read.key] = None
                    continue
                if read.id in self._sums:
                    moved[read.key] = self._sums[read.id] != checksum
                self._sums[read.id] = checksum
                if read.holders:
                    slack = size * max(ROUNDING, read.precision)
                    by_group.setdefault(read.holders.group, []).append((read, checksum, slack))
            self._stillness.add(asked.step, asked.updates, asked.rate, asked.suspect, moved)
            self.unsent += (self._record(asked, group, rows, moved) for group, rows in by_group.items())

    def _record(
        self, asked: _Asked, group: int, rows: list[tuple[_Read, float, float]], moved: dict[str, bool | None]
    ) -> Look:
        reads = [read for read, _, _ in rows]
        trained = {read.id for read in reads if read.is_optimized and moved.get(read.key)} - self._trained
        described = {
            read.id: read.weight
            for read in reads
            if read.weight and read.holders and read.holders.is_first
            if self._described.get(read.id) != read.weight
        }
        self._trained |= trained
        self._described |= described
        checksums = np.array([(read.id, checksum, slack) for read, checksum, slack in rows], CHECKSUM)
        return Look(
            asked.moment, asked.step, group, checksums.tobytes(), tuple(trained), described, asked.rate
        )


def _checksum(values: Array) -> tuple[float, float]:
    """The checksum, and the size of the values, which is not finite where training has blown them up."""
    plain = values.tolist()
    if not (size := math.hypot(*plain)) < MAX_SIZE:
        return 0.0, math.inf
    return sum(map(operator.mul, plain, _FACTORS)), size
