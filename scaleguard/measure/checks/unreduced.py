"""Finds the parameters that an optimizer updates although DDP does not reduce their gradients.

DDP does not say which parameters its buckets hold, but its reducer keeps three references to each: in its
list, in a bucket, and through the node that accumulates the gradient. So the count of references tells.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace
from torch import nn

from ...records.facts import Unreduced
from ...records.wording import MAX_LISTED, printable
from ..core.instrument import Instrument, Rank
from ..core.passive import attribute, bytes_in, class_names, named_modules, unobserved
from ..step.buckets import gradient_nodes

# This is the reducer's three and Python's own. Any other parameter has at most its node's beside Python's.
REDUCED_REFERENCES = 4
# An optimizer is looked at in the first steps of each epoch, and then at this interval.
LONGEST_PAUSE = 31
MAX_OPTIMIZERS = 16
# A parameter outside the model counts once one of this many backward passes has been seen to reach it.
# Otherwise it may be a copy, in higher precision, of one whose gradient is reduced.
SEARCHED_PASSES = 8
# Megatron, DeepSpeed and FastMoE mark the parameters that differ by rank with these values.
_MARKS = {"allreduce": False, "tensor_model_parallel": True, "expert": True, "dp_comm": "none"}


class UnreducedParameters(Instrument):
    """It keeps only the ids of parameters."""

    def __init__(self, rank: Rank, wrappers: Callable[[], Sequence[nn.Module]]) -> None:
        super().__init__(rank)
        self.unfrozen: Unreduced | None = None
        self.unwrapped: Unreduced | None = None
        self.suspects: dict[int, tuple[str, int]] = {}  # those outside the wrappers: their names and bytes
        self._wrappers, self._models = wrappers, rank.facts.models
        self._updates: dict[int, int] = {}  # by optimizer
        self._judged: set[int] = set()
        self._searches_left = self._epoch = 0

    def counters(self) -> dict[str, Any]:
        return {"unfrozen": self.unfrozen, "unwrapped": self.unwrapped}

    def optimizer_stepped(self, optimizer: Any) -> None:
        step, epoch = self.recorder.steps, self.recorder.epochs
        if self.recorder.held is not None or not hasattr(nn.Parameter, "_use_count"):
            return
        if epoch != self._epoch or len(self._updates) > MAX_OPTIMIZERS:
            self._epoch = epoch
            self._updates.clear()
        count = self._updates[id(optimizer)] = self._updates.get(id(optimizer), 0) + 1
        due = count % LONGEST_PAUSE == 0 or count <= 2
        if due and (wrappers := self._wrappers()):
            with unobserved():
                if found := self._unjudged(optimizer):
                    self._judge(found, wrappers, step)

    def backward_begins(self, tensors: Any) -> None:
        if not self.suspects:
            return
        with unobserved():
            reached = [id(node.variable) for node in gradient_nodes(tensors)]
        if found := [self.suspects.pop(one) for one in reached if one in self.suspects]:
            self.unwrapped = _with(self.unwrapped, sorted(found), self.recorder.steps)
        self._searches_left -= 1
        if self._searches_left <= 0:
            self.suspects.clear()

    def _unjudged(self, optimizer: Any) -> list[Any]:
        found, groups = [], attribute(optimizer, "param_groups")
        for group in groups if type(groups) is list else ():
            if type(group) is not dict or (type(rate := group.get("lr")) in (int, float) and not rate):
                continue
            for one in group["params"]:
                # A parameter of another class, such as a DTensor, is sharded or reduced in its own way.
                if id(one) not in self._judged and type(one) is nn.Parameter and one.grad is not None:
                    self._judged.add(id(one))
                    if not _is_reduced(one) and not _is_marked(one):
                        found.append(one)
        return found

    def _judge(self, found: list[Any], wrappers: Sequence[nn.Module], step: int) -> None:
        inside, left_out, reduced = {}, set(), False
        for wrapper in wrappers:
            ignored = attribute(wrapper, "parameters_to_ignore") or ()
            for name, one in _named(attribute(wrapper, "_modules")["module"]):
                inside[id(one)] = name
                reduced |= _is_reduced(one)
                if name in ignored:
                    left_out.add(id(one))
        models = [inner for model in self._models() for _, inner in named_modules(model)]
        if not reduced or any("FullyShardedDataParallel" in class_names(one) for one in models):
            return  # This version of torch counts references in another way, or FSDP reduces these.
        outside = {id(one): name for model in self._models() for name, one in _named(model)}
        found = [one for one in found if id(one) not in left_out]
        if unfrozen := [(inside[id(one)], bytes_in(one)) for one in found if id(one) in inside]:
            self.unfrozen = _with(self.unfrozen, unfrozen, step)
        for one in found:
            if id(one) not in inside:
                name = outside.get(id(one), f"a parameter of shape {list(one.shape)}")
                self.suspects[id(one)], self._searches_left = (name, bytes_in(one)), SEARCHED_PASSES


def _is_reduced(parameter: Any) -> bool:
    return bool(parameter._use_count() >= REDUCED_REFERENCES)


def _is_marked(parameter: Any) -> bool:
    marks = ((attribute(parameter, name), value) for name, value in _MARKS.items())
    return attribute(parameter, "_ddp_ignored") is True or any(
        type(mark) is type(value) and mark == value for mark, value in marks
    )


def _named(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        (f"{path}.{name}" if path else name, one)
        for path, module in named_modules(model)
        for name, one in (attribute(module, "_parameters") or {}).items()
        if one is not None
    ]


def _with(before: Unreduced | None, found: list[tuple[str, int]], step: int) -> Unreduced:
    before = before or Unreduced(since_step=step)
    return replace(
        before,
        names=(*before.names, *(printable(name) for name, _ in found))[:MAX_LISTED],
        count=before.count + len(found),
        bytes=before.bytes + sum(size for _, size in found),
    )
