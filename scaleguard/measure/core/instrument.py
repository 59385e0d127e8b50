"""What an instrument is, and what all instruments of a rank share."""

from dataclasses import dataclass, field
from typing import Any

from ..facts.collector import Facts, Warn
from ..facts.job import Job
from .patches import Patches
from .recorder import Recorder


@dataclass
class Rank:
    job: Job
    recorder: Recorder
    facts: Facts
    warn: Warn
    instruments: list["Instrument"] = field(default_factory=list)
    is_brief: bool = False  # Only the instruments that need every step are told of this one's events.
    is_quiet: bool = False  # The step is brief and there is no such instrument, so `tell` need not be called.
    attended_step: int = 0  # No step up to this one is brief.
    _listeners: tuple[dict[str, list[Any]], ...] = field(default_factory=lambda: ({}, {}))  # by `is_brief`

    def tell(self, event: str, *args: Any) -> None:
        """Call the method `event` on each instrument that overrides it. An exception stops the measuring."""
        if (listeners := self._listeners[self.is_brief].get(event)) is None:
            listeners = self._find_listeners(event, self.is_brief)
        try:
            for listener in listeners:
                listener(*args)
        except Exception as error:
            self.recorder.fail(error)

    def attend(self) -> None:
        """Have every instrument told of the rest of this step, and of the next."""
        self.is_brief = False
        self.attend_next()

    def attend_next(self, steps: int = 1) -> None:
        """Keep the next steps from being brief. Any thread may call this."""
        self.is_quiet, self.attended_step = False, max(self.attended_step, self.recorder.steps + steps)

    def _find_listeners(self, event: str, is_brief: bool) -> list[Any]:
        found = self._listeners[is_brief][event] = [
            getattr(one, event)
            for one in self.instruments
            if getattr(type(one), event) is not getattr(Instrument, event)
            and (one.needs_every_step or not is_brief)
        ]
        return found


class Instrument:
    """Measures one thing, with its own state and patches. All but `counters` runs on the training thread."""

    needs_every_step = False  # whether it is told of the events in brief steps too

    def __init__(self, rank: Rank) -> None:
        self.rank, self.recorder = rank, rank.recorder
        self.patches = Patches(rank.recorder.is_own_thread, rank.facts.missing)

    def install(self) -> None:
        """Put the wrappers and hooks in place."""

    # These are the events of a step, in their usual order.

    def fetch_begins(self) -> None:
        """The trainer is about to fetch its next batch, if there is one."""

    def batch_comes(self, batch: Any) -> None:
        """A batch has been fetched.

        This may be called twice for it: before and after its move to the device.
        """

    def step_begins(self, batch: Any) -> None: ...

    def step_takes_another_batch(self) -> None:
        """A further batch has come from the step's loader before any backward pass."""

    def model_is_called(self, module: Any, inputs: Any) -> None:
        """The model is called with gradients, in a step that has no batch.

        `module` may also be a submodule.
        """

    def input_comes(self, inputs: Any) -> None:
        """The model's inputs are given in place of the step's batch, or of a part of it."""

    def backward_is_split(self) -> None:
        """The backward pass that begins next computes only some of the gradients."""

    def backward_begins(self, tensors: Any) -> None:
        """A backward pass begins. Under reentrant checkpointing this is also called inside another one."""

    def backward_ends(self) -> None: ...

    def optimizer_steps(self, optimizer: Any) -> None: ...

    def optimizer_stepped(self, optimizer: Any) -> None: ...

    def save_begins(self) -> None:
        """The program writes a checkpoint, or a part of one."""

    def step_returns(self) -> None:
        """The step function or the epoch is over, and callbacks may follow."""

    def batches_run_out(self) -> None:
        """The epoch has no more batches."""

    def step_ends(self) -> None:
        """The next batch has come, or the run is ending."""

    def counters(self) -> dict[str, Any]:
        """What has been counted so far, as fields of `Counters`."""
        return {}

    def close(self) -> None:
        """Remove the patches, and let go of the user's objects. It must be harmless to run twice."""
        self.patches.undo()
