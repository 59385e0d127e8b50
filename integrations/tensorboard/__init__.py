"""TensorBoard: a sink that logs to it, and a tab of ScaleGuard's own."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .sink import TensorBoardSink

__all__ = ["TensorBoardSink"]


def __getattr__(name: str) -> object:
    # TensorBoard imports this package as it starts, and does not start if that fails.
    if name != "TensorBoardSink":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .sink import TensorBoardSink

    return TensorBoardSink
