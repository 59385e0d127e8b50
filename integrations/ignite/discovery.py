"""Finds an Engine's models and optimizers in what its step function refers to. Nothing is called."""

import functools
import gc
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from ignite.engine import Engine, State
from torch.utils.data import DataLoader, Dataset

from scaleguard.measure.meter import Setting
from scaleguard.paths import as_url, local_path

MAX_DEPTH, MAX_ITEMS, MAX_VISITS = 6, 64, 5000
_OPAQUE = (ModuleType, type, str, bytes, torch.Tensor, DataLoader, Dataset, State)
# The globals of these packages' functions hold no model of the user's.
_LIBRARIES = ("torch.", "ignite.", "logging", "numpy", "scaleguard.")


def describe(engine: Engine, models: list[Any], optimizers: list[Any]) -> Setting:
    found = list(_reachable(engine))
    modules = [each for each in found if isinstance(each, torch.nn.Module) and _has_parameters(each)]
    roots = _outermost(modules)
    # Given the module inside a wrapper, it is still the wrapper that the step calls.
    wrappers = [root for root in roots if any(inner in models for inner in root.modules())]
    return Setting(
        trainer="ignite",
        models=_outermost(wrappers + models) if models else roots,
        loader=engine.state.dataloader,
        iterator=lambda: engine._dataloader_iter,
        optimizers=optimizers or [each for each in found if isinstance(each, torch.optim.Optimizer)],
        step_budget=getattr(engine.state, "max_iters", None),
        backward_ends_forward=True,
    )


def log_dir(engine: Engine) -> Path | None:
    """The folder of a TensorboardLogger that is attached to `engine`."""
    for _, args, _ in itertools.chain.from_iterable(list(engine._event_handlers.values())):
        for arg in args:
            if type(arg).__name__ == "TensorboardLogger":
                folder = getattr(arg.writer, "log_dir", None) or getattr(arg.writer, "logdir", None)
                if folder and not as_url(folder):
                    return local_path(folder).absolute()
    return None


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _outermost(modules: list[torch.nn.Module]) -> list[torch.nn.Module]:
    inner = {id(child) for module in modules for child in module.modules() if child is not module}
    return list({id(module): module for module in modules if id(module) not in inner}.values())


def _reachable(engine: Engine) -> Iterator[Any]:
    own = [value for name, value in vars(engine).items() if not name.startswith("_")]
    queue = [(value, 0) for value in (engine._process_function, *own)]
    seen = {id(engine)}
    for value, depth in queue:
        if id(value) in seen or len(seen) > MAX_VISITS:
            continue
        seen.add(id(value))
        # By type: isinstance would ask a proxy object for its __class__.
        if issubclass(type(value), torch.nn.Module | torch.optim.Optimizer):
            yield value
        elif depth < MAX_DEPTH and not issubclass(type(value), _OPAQUE):
            try:
                queue += [(inner, depth + 1) for inner in _referents(value)]
            except Exception:  # an object that will not be looked into holds nothing that we can use
                continue


def _referents(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        cells = gc.get_referents(*value.__closure__ or ())  # a cell may be empty
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        names = () if (value.__module__ or "").startswith(_LIBRARIES) else _names_in(value.__code__)
        return [*cells, *defaults, *(value.__globals__[name] for name in names if name in value.__globals__)]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, MAX_ITEMS))
    if type(value).__module__.startswith(_LIBRARIES):
        return []
    return [*itertools.islice(vars(value).values(), MAX_ITEMS), vars(type(value)).get("__call__")]


def _names_in(code: CodeType) -> list[str]:
    nested = (name for const in code.co_consts if isinstance(const, CodeType) for name in _names_in(const))
    return [*code.co_names, *nested]
