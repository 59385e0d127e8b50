"""How a model is split over ranks, and how much it computes."""

from typing import Literal

from .base import Record
from .steps import Purpose

Role = Literal["data", "tensor", "pipeline", "expert", "context", "other"]
PRECISIONS = HALF, TF32, FP32 = "16-bit", "tf32", "fp32"
ROLE_OF_PURPOSE: dict[int, Role] = {
    Purpose.GRADIENTS: "data",
    Purpose.PARAMETERS: "data",
    Purpose.ACTIVATIONS: "tensor",
    Purpose.STAGES: "pipeline",
    Purpose.EXPERTS: "expert",
}


class Splitting(Record, frozen=True):
    """What a rank's collectives have shown of its part in the model."""

    is_stage: bool = False  # It sends or receives activations.
    upstream: int | None = None  # the rank whose activations it needs before it can send or run backward
    experts: int | None = None  # the label of the group in which it exchanges tokens with all others


class Flops(Record, frozen=True):
    """The operations in the matrix products of one step's forward and backward passes."""

    own: float = 0.0
    shared: float = 0.0  # Every rank of a tensor-parallel group counts these in full.
    input_size: float = 0.0  # of that step
    precision: str = ""  # one of PRECISIONS; empty where it is unknown or another
    unknown: str = ""  # why they could not be counted


UNSPLIT = Splitting()
