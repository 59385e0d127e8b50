"""Takes checksums of a few parameters between steps, after the same updates on every rank."""

import math
from typing import Any

import torch

from ...jobs_errors import is_kernel_fault
from ...records.phases import OTHER
from ...records.steps import Flag, label_of
from ...records.weights import Weight
from ...records.wording import printable
from ..collectives.calls import Collectives
from ..collectives.ddp import Ddp
from ..core.instrument import Instrument, Rank
from ..core.memory import local_part
from ..core.passive import attribute, unobserved
from ..gpu.clock import DeviceClock
from .checksums import Asked, Checksums, Kind, Read
from .parameters import Optimizers, Parameter
from .replicas import Holders, ReplicaGroups
from .stillness import Progress, Stillness, suspicion
from .values import MAX_TENSORS, Values

# The weights are read after each of the first updates. The pause then grows with their number, up to a limit.
AGE_PER_PAUSE, LONGEST_PAUSE = 8, 128
# A look reads at least this many parameters, and more if it would take over so many looks to read them all.
MIN_TENSORS, LOOKS_FOR_ALL = 32, 8
# A fused optimizer also steps when the loss scaler skips the update, and a scale can be halved this often.
MAX_HALVINGS = 128


class WeightLooks(Instrument):
    """Reads the weights now and then. Between readings it holds no tensor, model or optimizer."""

    def __init__(
        self,
        rank: Rank,
        device: torch.device,
        clock: DeviceClock | None,
        ddp: Ddp | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        super().__init__(rank)
        # Replicas must count the same updates. A single process counts those of its full steps.
        self.needs_every_step = rank.job.world_size > 1
        self.checksums, self._collectives = Checksums(), collectives
        self._ddp, self._groups = ddp, ReplicaGroups(rank, ddp, collectives)
        self._values: Values[Asked] = Values(device, clock)
        self._optimizers = Optimizers()
        # An update counts for the schedule once its gradients are reduced or an optimizer has used them.
        self._moment = self._reductions = self._epoch = self._epoch_began = self._looks = 0
        self._due: float = 0
        self._updates = self._scaled_updates = 0
        self._has_gradients: bool | None = None  # It is None until a backward pass has been seen.
        self._may_be_skipped = False
        self._may_look_again = False
        self._most_exchanged = self._looked_at = 0

    def backward_begins(self, tensors: Any) -> None:
        if self.recorder.held is None:
            self._has_gradients = True
            self._attempt(self._optimizers.search, tensors)

    def optimizer_steps(self, optimizer: Any) -> None:
        """Notes the gradients before the optimizer steps, since some optimizers drop them as they do.

        They are noted again afterwards, since a closure makes them only during the step.
        """
        self._may_be_skipped = attribute(optimizer, "found_inf") is not None
        self._note(optimizer, has_stepped=False)

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._note(optimizer, has_stepped=True)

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
        # The job's own collectives may have averaged the weights, which shows only right after them.
        exchanged = self._collectives.take_extra_bytes() if self._collectives else 0
        self._most_exchanged = max(self._most_exchanged, exchanged)
        kinds: list[Kind] = []
        if self._may_look_again and 2 * exchanged > self._most_exchanged and self._moment > self._looked_at:
            self._may_look_again = False
            kinds.append("again")
        if self._moment >= self._due:
            self._due = self._moment + min(max(self._moment // AGE_PER_PAUSE, 1), LONGEST_PAUSE)
            self._may_look_again, self._looked_at = True, self._moment
            kinds.append("whole" if self.checksums.stillness.needs_whole_sums else "next")
        if kinds:
            self.recorder.within(OTHER, self._attempt, self._look_each, kinds)
        elif self._values.is_waiting:
            self._attempt(self._take_arrived)

    def counters(self) -> dict[str, Any]:
        stillness = self.checksums.stillness
        return {
            "stale": stillness.result,
            "weights_move": stillness.moves,
            "local_sgd": self._groups.local_sgd or bool(self._groups.averaged),
        }

    def close(self) -> None:
        self._due = math.inf
        self._values.close()

    def _note(self, optimizer: Any, has_stepped: bool) -> None:
        if self.recorder.held is None and (self._optimizers.add(optimizer) or self._moment + 1 >= self._due):
            self._attempt(self._optimizers.note_gradients, optimizer, has_stepped)

    def _attempt(self, action: Any, *args: Any) -> None:
        try:
            if self._due < math.inf:
                with unobserved():
                    action(*args)
        except Exception as error:
            if is_kernel_fault(error):
                raise
            self.close()
            self.checksums.stillness = Stillness()
            self.rank.warn("stopped looking at the weights", error)

    def _look_each(self, kinds: list[Kind]) -> None:
        for kind in kinds:
            self._look(kind)
        if self.recorder.device:
            self.recorder.device.work_launched()

    def _look(self, kind: Kind) -> None:
        optimizers, models = self._optimizers, self._groups.models()
        parameters = optimizers.parameters(models)
        if optimizers.reached and self._groups.find_wrappers(optimizers.reached):
            parameters = optimizers.parameters(models := self._groups.models())
        self._groups.note_all_reduces(parameters)
        at_once = min(max(MIN_TENSORS, -(-len(parameters) // LOOKS_FOR_ALL)), MAX_TENSORS)
        turns = max(-(-len(parameters) // at_once), 1)
        self._looks += kind != "again"
        chosen, suspect = parameters[self._looks % turns :: turns], suspicion(parameters, optimizers)
        if kind == "whole":
            chosen = [one for one in chosen if suspect and one.key in suspect.keys]
        tensors, reads, without_values = [], [], dict[str, bool | None]()
        for one, holders in zip(chosen, self._groups.of(models, chosen), strict=True):
            tensor = local_part(one.tensor)
            if not self._values.can_read(tensor) or not tensor.numel():
                is_empty_shard = tensor is not None and tensor is not one.tensor and not tensor.numel()
                without_values[one.key] = False if is_empty_shard else None
            else:
                reads.append(self._read_of(one, tensor, holders, kind == "whole"))
                tensors.append(self._values.sum_of(tensor) if kind == "whole" else tensor)
        progress = Progress(self.recorder.steps - 1, self._updates, optimizers.rate, suspect)
        moment = self._moment, self._epoch_began, kind != "again"
        averaged = [one.key for one in parameters] if self._groups.local_sgd else self._groups.averaged
        self.checksums.withdraw(averaged, moment, progress.step)
        self._values.ask(tensors, Asked(kind, moment, self._reductions, progress, reads, without_values))
        self._take_arrived()

    def _read_of(self, parameter: Parameter, tensor: Any, holders: Holders | None, is_whole: bool) -> Read:
        optimizers = self._optimizers
        is_compared = (
            holders and not is_whole and (parameter.in_model or id(parameter.tensor) in optimizers.reached)
        )
        return Read(
            key=parameter.key,
            id=label_of(f"{parameter.key} {list(tensor.shape)} {is_whole}"),
            precision=torch.finfo(tensor.dtype).eps,
            is_optimized=parameter.is_held or (bool(optimizers.copies) and parameter.tensor.requires_grad),
            holders=holders if is_compared else None,
            weight=Weight(printable(parameter.name), tensor.nbytes, holders.place) if holders else None,
        )

    def _take_arrived(self) -> None:
        for asked, values in self._values.arrived():
            self.checksums.add(asked, values)
