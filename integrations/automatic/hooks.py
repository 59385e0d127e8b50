"""The wrappers that wait for training to begin. They stay for the life of the process.

Launchers import torch too, so the measuring and the rules are not loaded until the process makes an
optimizer.
"""

import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from scaleguard.live.lookout import LOOKOUT
from scaleguard.live.options import read_options, switched
from scaleguard.measure.core.wrapping import Function, replace, wrap
from scaleguard.measure.stacks.worker_stacks import WORKER_STACKS

if TYPE_CHECKING:
    from .found import FoundLoop

# torch's iterators keep no reference to their loader, so one is stored under this name.
LOADER = "_scaleguard_loader"

_found: "FoundLoop | None" = None
_tried = False


@functools.cache
def into_torch() -> None:
    for name in ("__init__", "__setstate__"):  # A spawned rank may be handed its optimizer.
        wrap(torch.optim.Optimizer, name, _make_optimizer)
    wrap(DataLoader, "_get_iterator", _open_loader)
    replace(_BaseDataLoaderIter, "__next__", _fetching)
    replace(torch.Tensor, "backward", _training)
    if dist.is_available():
        for name in ("recv", "broadcast", "scatter"):
            wrap(dist.ProcessGroup, name, _receiving(name))
        # pickle finds a function by the module that defines it, so both names must give the wrapper.
        wrap(dist.distributed_c10d, "destroy_process_group", _end_first)
        dist.destroy_process_group = dist.distributed_c10d.destroy_process_group
    if switched() is not False:
        LOOKOUT.stays = WORKER_STACKS.stays = True
        LOOKOUT.watch(read_options({}))
        WORKER_STACKS.install()
    os.register_at_fork(after_in_child=lambda: _found.leave_in_child() if _found else None)


@functools.cache
def into_accelerate() -> None:
    """Wraps Accelerate's loaders.

    They read one batch ahead, so their batches mark steps, not the inner ones.
    """
    for name in ("DataLoaderShard", "DataLoaderDispatcher"):
        kind = getattr(sys.modules["accelerate.data_loader"], name)
        wrap(kind, "__iter__", lambda original, loader: _Batches(original(loader), loader))


@functools.cache
def into_transformers() -> None:
    wrap(sys.modules["transformers.trainer"].Trainer, "train", _train_with_the_callback)


@functools.cache
def _into_autograd() -> None:
    for name in ("backward", "grad"):
        wrap(torch.autograd, name, _backward_from_several)


def _stay_off(error: Exception) -> None:
    print(f"ScaleGuard stays off: {error}. Training is not affected.", file=sys.stderr)


def expect_training() -> None:
    global _found, _tried
    if not _tried:
        _tried = True
        try:
            from .found import FoundLoop

            _found = FoundLoop.unless_switched_off()
        except Exception as error:
            _stay_off(error)


def _make_optimizer(original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    expect_training()
    if _found:
        _found.optimizer_made(optimizer)


def _open_loader(original: Function, loader: Any, /) -> Any:
    iterator = _found.open(original, loader) if _found else original(loader)
    if isinstance(iterator, _BaseDataLoaderIter):
        vars(iterator)[LOADER] = weakref.ref(loader)
    return iterator


def _fetching(original: Function) -> Function:
    def fetch(iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not _found or args or kwargs:
            return original(iterator, *args, **kwargs)
        return _found.fetch(original, iterator, vars(iterator).get(LOADER))

    return fetch


class _Batches:
    """Stands in for the generator of a loader."""

    def __init__(self, batches: Iterator[Any], loader: Any) -> None:
        self._batches, self._loader = batches, weakref.ref(loader)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        if is_dynamo_compiling() or _found is None:
            return next(self._batches)
        return _found.fetch(next, self._batches, self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


def _training(original: Function) -> Function:
    def backward(loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _found:
            _found.trains(loss)
        return original(loss, *args, **kwargs)

    return backward


def _backward_from_several(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if _found:
        _found.trains_from_several(args[0] if args else None)
    return original(*args, **kwargs)


def _receiving(name: str) -> Function:
    def call(group: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(group, *args, **kwargs)

    # In a group of a Python subclass, pybind11 takes a wrapper for an override and calls it again, unless the
    # call comes from a function that has the method's name and takes the group first.
    call.__code__ = call.__code__.replace(co_name=name)

    def receive(original: Function, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _found and args and _found.receives(args[0], from_one_to_one=name == "recv"):
            _into_autograd()
        return call(group, original, *args, **kwargs)

    return receive


def _end_first(original: Function, /, group: Any = None) -> Any:
    if _found and group in (None, dist.group.WORLD):
        _found.end()
    return original(group)


def _train_with_the_callback(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        from ..transformers.callback import add_unless_present

        add_unless_present(trainer)
    except Exception as error:
        _stay_off(error)
    return original(trainer, *args, **kwargs)
