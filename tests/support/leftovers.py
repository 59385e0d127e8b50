"""Finds our wrappers, hooks and threads, wherever they are in the process."""

import functools
import gc
import os
import sys

from scaleguard.background.threads import running

LIBRARIES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "ignite",
    "transformers",
    "accelerate",
    "tests.",
    "multiprocessing",
)


def is_ours(value):
    if type(value).__name__ == "_PicklesAsOriginal":
        return True
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return (
        code is not None
        and any(
            f"{os.sep}{part}{os.sep}" in code.co_filename and f"{os.sep}tests{os.sep}" not in code.co_filename
            for part in ("scaleguard", "integrations")
        )
        and "site-packages" not in code.co_filename
    )


def wrappers():
    owners = [module for name, module in list(sys.modules.items()) if name.startswith(LIBRARIES)]
    owners += [
        v for m in owners for v in list(getattr(m, "__dict__", {}).values()) if issubclass(type(v), type)
    ]
    values = [v for owner in owners for v in list(getattr(owner, "__dict__", {}).values())]
    found = [v._wrapper for v in values if type(v).__name__ == "_PicklesAsOriginal"]
    return found + [
        v for v in values if type(v) is type(is_ours) and hasattr(v, "__wrapped__") and is_ours(v)
    ]


def leftovers():
    import torch
    from torch.optim import optimizer

    hooks = [
        *optimizer._global_optimizer_pre_hooks.values(),
        *optimizer._global_optimizer_post_hooks.values(),
        *torch.nn.modules.module._global_forward_pre_hooks.values(),
        *torch._dynamo.callback_handler.start_callbacks,
    ]
    found = [function.__qualname__ for function in (*wrappers(), *filter(is_ours, hooks))]
    found += [
        "a callback of the collector" for callback in gc.callbacks if type(callback) is functools.partial
    ]
    return found + [thread.name for thread in running.copy().values()]


def has_kernels():
    import torch

    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
