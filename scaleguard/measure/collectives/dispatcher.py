"""Sees each collective in torch's dispatcher, which every library and compiled graph goes through.

A kernel of ours at the key `BackendSelect` runs just before the backend's, and passes the call on to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...records.steps import Shape
from ..core.compiler import unseen_by_compiler

# Each operation's shape, and its operators in the namespace `c10d`.
OPERATIONS = {
    "all_reduce": (Shape.SYMMETRIC, "allreduce_ allreduce_coalesced_"),
    "all_gather": (
        Shape.SYMMETRIC,
        "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_",
    ),
    "reduce_scatter": (
        Shape.SYMMETRIC,
        "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": (Shape.SYMMETRIC, "alltoall_ alltoall_base_"),
    "barrier": (Shape.SYMMETRIC, "barrier monitored_barrier_"),
    "broadcast": (Shape.ROOTED, "broadcast_"),
    "reduce": (Shape.ROOTED, "reduce_"),
    "gather": (Shape.ROOTED, "gather_"),
    "scatter": (Shape.ROOTED, "scatter_"),
    "send": (Shape.PAIR, "send"),
    "recv": (Shape.PAIR, "recv_ recv_any_source_"),
}


@dataclass(frozen=True)
class Operator:
    name: str  # of its operation
    shape: int
    places: dict[str, int]  # of its arguments; the tensors come before `process_group`
    has_work: bool

    def argument(self, name: str, args: tuple[Any, ...], default: Any) -> Any:
        """torch leaves out the last arguments where they have their default."""
        place = self.places.get(name, len(args))
        return args[place] if place < len(args) else default


# Each of these is given a function that runs the backend's kernel, and must return what that returns.
Launch = Callable[[Callable[[], Any], Operator, tuple[Any, ...]], Any]
Wait = Callable[[Callable[[], Any], torch.Tensor], Any]


class Kernels:
    """Registers and removes our dispatcher kernels.

    Removing a kernel frees it, even if another thread is just entering it. So they are removed only where
    torch lets us keep them alive, and otherwise stay registered and pass every call through.
    """

    def __init__(self) -> None:
        self._listeners: tuple[Launch, Wait] | None = None
        self._libraries: list[torch.library.Library] = []
        self._operators: list[Any] = []
        self._kept: list[object] = []

    def listen(self, launch: Launch, wait: Wait) -> None:
        if not self._libraries:
            self._put_in()
        self._listeners = launch, wait

    def stop_listening(self, take_out: bool = True) -> None:
        self._listeners = None
        if take_out and self._libraries and hasattr(torch.library, "get_kernel"):
            self._kept = [torch.library.get_kernel(one, "BackendSelect") for one in self._operators]
            self._operators = []
            while self._libraries:
                self._libraries.pop()._destroy()

    def _put_in(self) -> None:
        self._libraries = [torch.library.Library(space, "IMPL") for space in ("c10d", "_c10d_functional")]
        for name, (shape, operators) in OPERATIONS.items():
            found = (getattr(torch.ops.c10d, one, None) for one in operators.split())
            for overload in (one.default for one in found if one):
                places = {argument.name: at for at, argument in enumerate(overload._schema.arguments)}
                self._add(0, overload, Operator(name, shape, places, bool(overload._schema.returns)))
        self._add(1, torch.ops._c10d_functional.wait_tensor.default, None)

    def _add(self, library: int, overload: Any, operator: Operator | None) -> None:
        keys_below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        meta = torch._C.DispatchKey.Meta

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = partial(overload.redispatch, keys & keys_below, *args, **kwargs)
            # The compiler traces with meta tensors.
            if (listeners := self._listeners) is None or keys.has(meta):
                return unseen_by_compiler(run)
            if operator:
                return unseen_by_compiler(listeners[0], run, operator, args)
            return unseen_by_compiler(listeners[1], run, args[0])

        self._libraries[library].impl(overload, kernel, "BackendSelect", with_keyset=True)
        self._operators.append(overload)


KERNELS = Kernels()
