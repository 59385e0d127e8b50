"""Finds the calls of whole models, which are module calls that are not inside another module's call."""

import threading
from typing import Any

import torch

from ...measure.core.wrapping import Function, wrap


def around_model_calls(around: Function) -> None:
    inside = threading.local()

    def call(original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # In backward, gradient checkpointing calls single layers.
        if vars(inside) or torch._C._current_graph_task_id() >= 0:
            return original(module, *args, **kwargs)
        inside.is_called = True
        try:
            return around(original, module, *args, **kwargs)
        finally:
            del inside.is_called

    wrap(torch.nn.Module, "__call__", call)
