"""The FLOPs of one autograd node's forward and backward. Only shapes are read, and nothing that is saved.

A multiplication and an addition count as two. Attention counts in full, whatever its mask.
"""

import math
import re
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ...records.splitting import FP32, HALF, TF32
from ...records.wording import printable

Shape = tuple[int, ...]

# By node: the places of the two matrices among its inputs.
_MATRICES = {"Mm": (0, 1), "Bmm": (0, 1), "Addmm": (1, 2), "Baddbmm": (1, 2)}
_OTHER_PRODUCTS = re.compile(
    r"Mm|mm$|Mv$|mv$|Rnn|Lstm|Gru|^(Tri|Mkldnn)?[lL]inear|Matmul|Attention|Conv|dist$"
)
# A tensor passes no more nodes than this between a split layer and the attention that follows it.
MAX_BETWEEN = 32


class UncountableError(Exception):
    """The node may compute a product whose size its shapes do not show."""


def product_of(node: Any) -> float:
    name = _name(node)
    if isinstance(node, BackwardCFunction):
        _check_opaque(node, name)
    elif name in _MATRICES:
        left, right = map(_inputs(node).__getitem__, _MATRICES[name])
        inner = left[-1] if left else right[-2] if right else 0
        return _with_backward(math.prod(_output(node)) * inner, left, right)
    elif name == "Convolution":
        given, weight = _inputs(node)[:2]
        if weight and (positions := given if node._saved_transposed else _output(node)):
            return _with_backward(math.prod(positions) * math.prod(weight[1:]), given, weight)
        raise UncountableError("a convolution's weight or input has no gradient")
    elif name.startswith("ScaledDotProduct") and all((inputs := _inputs(node))[:3]):
        query, key, value = (one or () for one in inputs[:3])
        return _with_backward(math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]), query, key)
    elif _OTHER_PRODUCTS.search(name):
        raise UncountableError(f"the FLOPs of {name} are not known")
    return 0.0


def precision_of(node: Any, on_gpu: bool) -> str:
    dtype = next((one.dtype for one in node._input_metadata), None)
    if dtype != torch.float32:
        return HALF if dtype in (torch.float16, torch.bfloat16) else ""
    is_convolution = _name(node) == "Convolution"
    backend: Any = torch.backends.cudnn if is_convolution else torch.backends.cuda.matmul
    # Newer torch raises on reading the older flag once a program has set the newer one.
    if hasattr(torch.backends.cudnn, "conv"):
        takes_tf32 = (backend.conv if is_convolution else backend).fp32_precision == "tf32"
    else:
        takes_tf32 = backend.allow_tf32
    return TF32 if on_gpu and takes_tf32 else FP32


def is_on_a_shard(node: Any) -> bool:
    """Whether a product takes one rank's part of a DTensor. A DTensor's own products show whole shapes."""
    for _ in range(MAX_BETWEEN):
        below = (one for one, _ in node.next_functions[_MATRICES.get(_name(node), (0,))[0] :])
        if (node := next(below, None)) is None or _name(node) in ("Mm", "Addmm", "_FromTorchTensor"):
            return False
        if _name(node) == "_ToTorchTensor":
            return _inputs(node)[0] != _output(node)
    return False


def _check_opaque(node: Any, name: str) -> None:
    """Raises `UncountableError` if a custom autograd function may multiply matrices.

    It is assumed not to if its tensors keep their shapes, or if it takes one or two of the same shape, as
    activations and losses do.
    """
    if name.startswith("Compiled"):
        raise UncountableError("the model is compiled, which hides its shapes")
    taken = [shape for shape in _inputs(node) if shape and len(shape) > 1]
    given = [tuple(one.shape) for one in node._input_metadata]
    passes_on = all(given.count(shape) >= taken.count(shape) for shape in taken)
    # Five dimensions are those of queries, keys and values in one tensor.
    if not passes_on and (len(taken) > 2 or len(set(taken)) > 1 or len(taken[0]) > 4):
        raise UncountableError(f"{printable(name)} may multiply matrices out of autograd's sight")


def _with_backward(multiplications: int, *operands: Shape | None) -> float:
    """The FLOPs of a product and its backward. Each operand's gradient costs as much as the product."""
    return 2.0 * multiplications * (1 + sum(operand is not None for operand in operands))


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _output(node: Any) -> Shape:
    return tuple(node._input_metadata[0].shape)


def _inputs(node: Any) -> list[Shape | None]:
    """The shapes of the inputs that have a gradient."""
    return [below and tuple(below._input_metadata[at].shape) for below, at in node.next_functions]
