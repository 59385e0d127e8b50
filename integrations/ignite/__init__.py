"""ScaleGuard for PyTorch-Ignite."""

from ..versions import require

require("ignite")
require("torch")

from .handler import ScaleGuardHandler  # noqa: E402

__all__ = ["ScaleGuardHandler"]
