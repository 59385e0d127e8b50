"""How a rank's batches are counted and trained on."""

from .base import Record


class Batching(Record, frozen=True):
    manual_optimization: bool = False  # The trainer then refuses to accumulate gradients.
    groups_by_length: bool = False  # The user has asked the trainer to batch by length.
    whole_epochs: bool = True  # It is False where the user has asked for only a part of each epoch.
    source: str = ""  # where the count of samples comes from, as in "the loader and the batch"
    disagreement: str = ""  # what each source says, where they differ; the count is then unknown
    loader_size: int = 0  # of a full batch, where the loader or the trainer was told it
    logged_size: int = 0  # the batch size that the step tells its trainer, where that is always the same
    element_bytes: float = 0.0  # the mean over the tensors of the first batch
    padding_counted: bool = False  # The tokens have a mask that cannot be read.


UNDESCRIBED = Batching()
