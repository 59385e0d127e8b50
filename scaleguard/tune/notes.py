"""What the ranks of a trial tell `tune` besides their run. The files are deleted once they have been read."""

from pathlib import Path

import msgspec
from msgspec import Struct, field

# Loader workers report these two facts by creating an empty file of that name.
DRAWS, REPEATS_DRAWS = "draws", "repeats-draws"
# These classes of `torch.optim` have a fused form.
FUSED_OPTIMIZERS = ("Adam", "AdamW", "SGD")


class Pass(Struct, kw_only=True):
    """The checksums of one pass over a loader."""

    is_stream: bool
    workers: int
    indices: list[int] = field(default_factory=list)  # by batch, as far as the sampler was asked
    batches: list[int | None] = field(default_factory=list)  # None for one that cannot be read
    samples: list[int] = field(default_factory=list)  # of a stream
    has_ended: bool = False


class RankNotes(Struct, kw_only=True):
    # By kind of object, this has the user's file and line that made the first one.
    places: dict[str, tuple[str, int]] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)  # the classes that training has loaded from
    prefetch_factor: int = 0
    pins_memory: bool = False
    has_gradient_views: bool = False
    passes_an_update: int = 0  # the usual number of a DDP model's forward passes from one update to the next
    can_fuse: bool = False  # An optimizer has a fused form, and does not use it.
    recomputes: bool = False  # Gradient checkpointing is on.
    dataset_changes: bool = False  # The script changes a data set between epochs.
    # The rest is there only in a checked run.
    passes: list[Pass] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)  # None stands for one that is not finite
    numbers: list[float | None] = field(default_factory=list)  # the losses and some gradients' norms, in turn


class Notes(Struct, frozen=True, kw_only=True):
    ranks: list[RankNotes]
    draws: bool = False  # Loading draws random numbers.
    repeats_draws: bool = False  # Two workers, or two epochs, would draw the same ones.


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.json"


def read_notes(folder: Path, world_size: int) -> Notes | None:
    """The ranks' notes in `folder`, or None unless every rank has left its own."""
    try:
        files = [rank_file(folder, rank).read_bytes() for rank in range(world_size)]
        ranks = [msgspec.json.decode(content, type=RankNotes) for content in files]
    except (OSError, msgspec.DecodeError):
        return None
    return Notes(
        ranks=ranks, draws=(folder / DRAWS).exists(), repeats_draws=(folder / REPEATS_DRAWS).exists()
    )
