"""ScaleGuard for `lightning.pytorch` and `pytorch_lightning`."""

from .callback import ScaleGuardCallback

__all__ = ["ScaleGuardCallback"]
