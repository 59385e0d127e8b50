"""Reads the memory of a tensor or an array without any operation of torch's."""

import ctypes
from typing import Any

import numpy as np
import torch

from ...records.steps import Array
from .passive import attribute, class_name, dispatches, is_a, unobserved

# An array's elements are larger than this only if they are whole records or texts.
MAX_ELEMENT_BYTES = 2048


def local_part(tensor: Any) -> Any:
    """The dense tensor that holds this rank's values, or None where there is none."""
    if class_name(tensor) == "DTensor":
        tensor = attribute(tensor, "_local_tensor")
    if not is_a(tensor, torch.Tensor) or dispatches(tensor):
        return None
    with unobserved():
        base: Any = torch._C.TensorBase
        is_dense = base.layout.__get__(tensor) == torch.strided and not base.is_nested.__get__(tensor)
    return tensor if is_dense else None


def memory_of(array: Any) -> Array | None:
    """A view of the array's bytes, or None where they are not plain values in this process's memory.

    It must not outlive `array`. `Tensor.numpy()` would keep the user from ever resizing the tensor.
    """
    if is_a(array, np.ndarray):
        view: Array = np.ndarray.view(array, np.ndarray)
        return None if view.dtype.hasobject or view.itemsize > MAX_ELEMENT_BYTES else view
    if local_part(array) is not array:
        return None
    base: Any = torch._C.TensorBase
    with unobserved():
        if not base.is_cpu.__get__(array):
            return None
        storage, size = base.untyped_storage(array), base.element_size(array)
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        strides = [stride * size for stride in base.stride(array)]
        # NumPy refuses a shape that reaches past the storage, as that of a freed tensor does.
        return np.ndarray(base.size(array), f"V{size}", memory, base.storage_offset(array) * size, strides)
