"""Finds the tokens in a batch, and counts them without their padding where a mask can be read."""

import ctypes
import math
import operator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ..core import passive
from ..core.passive import attribute, is_a, items, stored_length
from .contents import MAX_ITEMS, as_dict

NAMES = ("input_ids", "token_ids", "tokens", "src_tokens")
MASK = "attention_mask"
# A longer list of sequences is estimated from this many of them.
MAX_SEQUENCES = 256

_dtype = vars(torch._C.TensorBase)["dtype"].__get__


class Tokens(NamedTuple):
    number: int = 0
    with_padding: bool = False  # They have a mask, but that is on a device or has another shape.
    padded: int = 0  # their number with the padding, where a mask has shown that


def tokens_of(batch: Any) -> Tokens:
    if (named := as_dict(batch)) is not None:
        stored = {key: value for key, value in islice(named.items(), MAX_ITEMS) if type(key) is str}
    elif is_a(batch, list, tuple, torch.Tensor):
        return Tokens(_unnamed(batch))
    else:
        stored = {name: attribute(batch, name) for name in (*NAMES, MASK)}
    for name in NAMES:
        if (tokens := _named(stored, name, MASK)).number:
            return tokens
    # A sample may have several texts, as in "query_input_ids" and "answer_input_ids".
    prefixes = [name.removesuffix(NAMES[0]) for name in stored if name.endswith(f"_{NAMES[0]}")]
    parts = [_named(stored, prefix + NAMES[0], prefix + MASK) for prefix in prefixes]
    padded = sum(part.padded for part in parts) * all(part.padded for part in parts)
    return Tokens(sum(part.number for part in parts), any(part.with_padding for part in parts), padded)


def _named(stored: dict[str, Any], name: str, mask_name: str) -> Tokens:
    number = 0 if (ids := stored.get(name)) is None else _count(ids)
    if not number or (mask := stored.get(mask_name)) is None:
        return Tokens(number)
    unmasked = _unmasked(mask, number)
    return Tokens(number, with_padding=True) if unmasked is None else Tokens(unmasked, padded=number)


def _unmasked(mask: Any, size: int) -> int | None:
    """The places that are set in a mask of `size` elements. It is read as bytes, so that torch runs no
    operation."""
    if type(mask) is not torch.Tensor:
        return None
    with passive.unobserved():
        if not mask.is_cpu or mask.is_nested or mask.layout != torch.strided or mask.numel() != size:
            return None
        shape, width, stride = mask.shape, mask.element_size(), mask.stride()
        span = width * (1 + sum(map(operator.mul, shape, stride)) - sum(stride))
        if width * mask.storage_offset() + span > mask.untyped_storage().nbytes():  # It has been freed.
            return None
        stored = ctypes.string_at(mask.data_ptr(), span)
    return int(np.count_nonzero(np.ndarray(shape, f"u{width}", stored, 0, [width * one for one in stride])))


def _unnamed(batch: Any) -> int:
    """The tokens in a batch without field names.

    Only a language model's batch is recognised: ids alone, or ids and targets of the same shape.
    """
    parts = [batch] if is_a(batch, torch.Tensor, PackedSequence) else items(batch, 2)
    if parts and is_a(parts[0], PackedSequence):
        return _count(items(parts[0], 1)[0])
    if parts and as_dict(parts[0]) is not None:
        return tokens_of(parts[0]).number
    shapes = {passive.shape_of(part) if _holds_ids(part) else None for part in parts}
    shape = shapes.pop() if len(shapes) == 1 else None
    return math.prod(shape) if shape and len(shape) == 2 and min(shape) > 0 and shape[1] > 1 else 0


def _count(ids: Any) -> int:
    if type(ids) is not torch.Tensor and is_a(ids, list, tuple):
        some = items(ids, MAX_SEQUENCES, spread=True)
        found = sum(_count(one) for one in some if is_a(one, torch.Tensor))
        return round(found * stored_length(ids) / len(some)) if found else 0
    if not _holds_ids(ids):
        return 0
    with passive.unobserved():
        return int(torch.Tensor.numel(ids))


def _holds_ids(value: Any) -> bool:
    if type(value) is not torch.Tensor and not (is_a(value, torch.Tensor) and passive.shape_of(value)):
        return False
    with passive.unobserved():
        return _dtype(value) in (torch.int64, torch.int32)
