"""ScaleGuard for Hugging Face's Trainer."""

from ..versions import require

require("torch")
require("transformers")

from .callback import ScaleGuardCallback  # noqa: E402

__all__ = ["ScaleGuardCallback"]
