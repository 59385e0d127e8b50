"""Sees in a stack whether a loop in a library has moved on, for times when no event says so."""

from types import FrameType

from ..core.passive import attribute
from ..stacks.frames import library_frames

# By module and function: the variable that counts the loop's passes, and the attributes that lead to it.
COUNTERS: dict[tuple[str, str], list[tuple[str, ...]]] = {
    ("torch.utils.data._utils.fetch", "fetch"): [("data",), ("idx",)],
    ("torch.utils.data._utils.fetch", "<listcomp>"): [("idx",)],
    ("torch.utils.data.dataloader", "__next__"): [("self", "_num_yielded")],
    ("lightning.loops.training_epoch_loop", "advance"): [("batch_idx",)],
    ("lightning.loops.evaluation_loop", "_evaluation_step"): [("batch_idx",), ("dataloader_idx",)],
    ("lightning.loops.prediction_loop", "_predict_step"): [("batch_idx",), ("dataloader_idx",)],
    ("ignite.engine.engine", "run"): [("self", "state", "iteration")],
    ("transformers.trainer", "evaluation_loop"): [("step",)],
    ("transformers.trainer", "train"): [("self", "state", "global_step")],
}


def loop_counts(frames: list[FrameType]) -> tuple[int, ...]:
    """The counts of the loops that `frames` are in. They are compared, and never recorded.

    Reading a frame's variables keeps them alive until it ends, so this is only for a thread that seems stuck.
    """
    counts = []
    for module, function, frame in library_frames(frames):
        for variable, *names in COUNTERS.get((module, function), ()):
            value = frame.f_locals.get(variable)
            for name in names:
                value = attribute(value, name)
            if type(value := len(value) if type(value) is list else value) is int:
                counts.append(value)
    return tuple(counts)


def is_loading(frames: list[FrameType]) -> bool:
    return any(place[:2] == ("torch.utils.data.dataloader", "__next__") for place in library_frames(frames))
