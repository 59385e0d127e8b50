"""Finds an Engine's models and optimizers in what its step function refers to. Nothing is called."""

import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from ignite.engine import Engine, State
from torch.utils.data import DataLoader, Dataset

from scaleguard.measure.core import passive
from scaleguard.measure.core.passive import is_a
from scaleguard.measure.loop import Setting
from scaleguard.paths import as_url, local_path

MAX_DEPTH, MAX_ITEMS, MAX_VISITS = 6, 64, 5000
_OPAQUE = (ModuleType, type, str, bytes, torch.Tensor, DataLoader, Dataset, State)
# The globals of these packages' functions hold no model of the user's.
_LIBRARIES = ("torch.", "ignite.", "logging", "numpy", "scaleguard.")


def describe(
    engine: Engine, models: list[Any], optimizers: list[Any], steps_done: Callable[[], int]
) -> Setting:
    found = list(_reachable(engine))
    roots = _outermost([each for each in found if is_a(each, torch.nn.Module) and passive.tensors_of(each)])
    # If the user names the module inside a wrapper such as DDP, the step still calls the wrapper.
    given = set(map(id, models))
    wrappers = [root for root in roots if any(id(inner) in given for _, inner in passive.named_modules(root))]
    return Setting(
        trainer="ignite",
        models=_outermost(wrappers + models) if models else roots,
        loader=engine.state.dataloader,
        iterator=lambda: engine._dataloader_iter,
        optimizers=optimizers or [each for each in found if is_a(each, torch.optim.Optimizer)],
        step_budget=getattr(engine.state, "max_iters", None),
        trainer_step=steps_done,
        job_step=steps_done,
        no_forward_events="call the module itself, and name it as in attach(trainer, model=model)",
    )


def log_dir(engine: Engine) -> Path | None:
    """The folder of a TensorboardLogger that is attached to `engine`."""
    for _, args, _ in itertools.chain.from_iterable(list(engine._event_handlers.values())):
        for arg in args:
            if passive.class_name(arg) == "TensorboardLogger":
                folder = getattr(arg.writer, "log_dir", None) or getattr(arg.writer, "logdir", None)
                if folder and not as_url(folder):
                    return local_path(folder).absolute()
    return None


def _outermost(modules: list[torch.nn.Module]) -> list[torch.nn.Module]:
    inner = {id(child) for module in modules for path, child in passive.named_modules(module) if path}
    return list({id(module): module for module in modules if id(module) not in inner}.values())


def _reachable(engine: Engine) -> Iterator[Any]:
    own = [value for name, value in vars(engine).items() if not name.startswith("_")]
    queue = [(value, 0) for value in (engine._process_function, *own)]
    seen = {id(engine)}
    for value, depth in queue:
        if id(value) in seen or len(seen) > MAX_VISITS:
            continue
        seen.add(id(value))
        if is_a(value, torch.nn.Module, torch.optim.Optimizer):
            yield value
        elif depth < MAX_DEPTH and not is_a(value, *_OPAQUE):
            queue += [(inner, depth + 1) for inner in _referents(value)]


def _referents(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        cells = gc.get_referents(*value.__closure__ or ())  # A cell may be empty.
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        names = () if (value.__module__ or "").startswith(_LIBRARIES) else _names_in(value.__code__)
        return [*cells, *defaults, *(value.__globals__[name] for name in names if name in value.__globals__)]
    if type(value) is MethodType:
        return [value.__self__, value.__func__]
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if is_a(value, dict, list, tuple):
        return passive.items(value, MAX_ITEMS)
    if passive.module_name(value).startswith(_LIBRARIES):
        return []
    return [*passive.attributes(value, MAX_ITEMS), passive.class_attribute(value, "__call__")]


def _names_in(code: CodeType) -> list[str]:
    nested = (name for const in code.co_consts if isinstance(const, CodeType) for name in _names_in(const))
    return [*code.co_names, *nested]
