"""Times `torch.distributed.checkpoint`, and flags the steps during which it writes in the background."""

import sys
import weakref
from concurrent.futures import Future
from typing import Any

from ...records.steps import Flag
from ..core.instrument import Instrument, Rank
from ..core.passive import attribute, is_a
from ..core.wrapping import Function
from .saves import Saves

PACKAGE = "torch.distributed.checkpoint"
# A program may have imported `save` and `async_save` by name, so the functions that those call are wrapped.
# Each is given by its module, its class if it has one, and its name.
PARTS = (
    ("state_dict_saver", "", "_save_state_dict"),
    ("state_dict_saver", "", "_stateful_to_state_dict"),
    ("staging", "DefaultStager", "stage"),
    ("staging", "BlockingAsyncStager", "stage"),
    ("_async_thread_executor", "_ThreadBasedAsyncCheckpointExecutor", "execute_save"),
    ("_async_process_executor", "_ProcessBasedAsyncCheckpointExecutor", "execute_save"),
)


class DistributedSaves(Instrument):
    def __init__(self, rank: Rank, saves: Saves) -> None:
        super().__init__(rank)
        self._saves, self._is_installed = saves, False
        self._futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()

    def step_begins(self, batch: Any) -> None:
        if self._futures and not all(future.done() for future in self._futures):
            self.recorder.flag(Flag.SAVING)
            self.rank.attend_next()
        # The package takes long to import, so it is wrapped only once the program has done that.
        if not self._is_installed and attribute(sys.modules.get(PACKAGE), "save"):
            self._is_installed = True
            for module, kind, name in PARTS:
                home = sys.modules.get(f"{PACKAGE}.{module}")
                self.patches.wrap(attribute(home, kind) if kind else home, name, self._save)

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = self._saves.timed(original, *args, **kwargs)
        if is_a(result, Future):
            self._futures.add(result)
            self.patches.wrap(Future, "result", self._wait)
        return result

    def _wait(self, original: Function, future: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(future) is Future and future in self._futures:
            return self._saves.timed(original, future, *args, **kwargs)
        return original(future, *args, **kwargs)
