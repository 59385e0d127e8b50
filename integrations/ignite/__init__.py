"""ScaleGuard for PyTorch-Ignite."""

from ..versions import require

require("torch")
require("ignite")

from .handler import ScaleGuardHandler  # noqa: E402

__all__ = ["ScaleGuardHandler"]
