"""Decides from the notes of two checked runs whether a change has left the training as it was."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..records import wording
from .change import Change
from .notes import Notes, Pass

# Sums in another order first differ by less than this share. Training then amplifies that without a bound.
ROUNDING = 1e-3
# Where two unchanged runs differ by less than this, a difference of ROUNDING is not their noise.
QUIET = ROUNDING / 100
# A change to the numbers may raise the mean loss by this share.
MAX_LOSS_RISE = 0.1
# Samples may be equal by chance, so a stream may repeat this share more than it did.
CHANCE_REPEATS = 0.02
# Where more of an unchanged stream's samples than this are equal, further repeats would not show.
MAX_OWN_REPEATS = 0.5


class TrainsDifferently(Exception):
    """A change has altered the training. The message says how."""


@dataclass
class _Check:
    before: Notes
    after: Notes
    again: Callable[[], Notes]  # gives another run without the change
    changes: Sequence[Change]

    def samples(self) -> tuple[str, bool]:
        """Returns what is known of the samples, and whether all batches are equal."""
        pairs = list(_passes(self.before, self.after))
        if not pairs:
            return "no DataLoader's samples to compare", True
        if any(change.regroups_samples for change in self.changes):
            return "other batches by design", False
        if not all(_agree(one.indices, other.indices) for one, other in pairs):
            if all(_agree(one.indices, other.indices) for one, other in _passes(self.before, self.again())):
                raise TrainsDifferently("its sampler draws other samples")
            return "samples that differ from run to run anyway", False
        if any(_ends_differ(one, other) for one, other in pairs):
            raise TrainsDifferently(
                "a pass over the data has another number of batches"
                + ", so its stream does not seem to shard by worker" * any(one.is_stream for one, _ in pairs)
            )
        if streams := [(one, other) for one, other in pairs if one.is_stream and _is_split_anew(one, other)]:
            return self._streams(streams), False
        if any(None in one.batches for one, _ in pairs):
            return "the same indices, in batches that could not be read", True
        if all(_agree(one.batches, other.batches) for one, other in pairs):
            return "the same samples", True
        if self._repeats_its_batches():
            raise TrainsDifferently("its batches hold other values, and not only for their random draws")
        return "the same indices, in batches that differ from run to run anyway", False

    def _repeats_its_batches(self) -> bool:
        return all(_agree(one.batches, other.batches) for one, other in _passes(self.before, self.again()))

    def _streams(self, pairs: list[tuple[Pass, Pass]]) -> str:
        """Compares streams whose order has changed, as it does when workers shard one and take turns."""
        before, after = (_repeats(notes) for notes in (self.before, self.after))
        if after > before + CHANCE_REPEATS:
            raise TrainsDifferently(
                f"{wording.percent(after)} of its samples are repeats, so the stream does not shard by worker"
            )
        if ended := [(one, other) for one, other in pairs if one.has_ended and other.has_ended]:
            if any(len(one.samples) != len(other.samples) for one, other in ended):
                raise TrainsDifferently("a pass over its stream has another number of samples")
            if all(one.samples and sorted(one.samples) == sorted(other.samples) for one, other in ended):
                return "the same samples, in another order"
            if all(one.samples for one, _ in ended):
                return "as many samples, none of them repeated"
        is_readable = all(one.samples for one, _ in pairs) and before <= MAX_OWN_REPEATS
        if not is_readable or not self._repeats_its_batches():
            raise TrainsDifferently(
                "nothing shows that its stream shards by worker, so samples may be repeated"
            )
        return "a stream in another order, with no sample repeated"

    def numbers(self) -> str:
        ranks = list(zip(self.before.ranks, self.after.ranks, strict=True))
        if not any(one.numbers for one, _ in ranks):
            return "no loss to compare"
        differences = [_differences(one.numbers, other.numbers) for one, other in ranks]
        if not any(map(any, differences)):
            return "the same loss"
        noises = [
            _differences(one.numbers, other.numbers)
            for one, other in zip(self.before.ranks, self.again().ranks, strict=True)
        ]
        if not any(map(any, noises)):
            first = max(next(filter(None, own), 0.0) for own in differences)
            if first > ROUNDING or not any(change.reorders_sums for change in self.changes):
                raise TrainsDifferently(
                    "its loss or its gradients differ, though the job repeats itself exactly"
                )
            return "the same loss, but for rounding"
        quiet = [
            difference
            for own, noise in zip(differences, noises, strict=True)
            for difference, worst in zip(own, accumulate(noise, max), strict=False)
            if worst <= QUIET
        ]
        if max(quiet, default=0) > ROUNDING:
            raise TrainsDifferently("its loss or its gradients differ by more than two unchanged runs do")
        return (
            "the same loss while the job repeats itself"
            if quiet
            else "a loss that differs from run to run anyway"
        )

    def changed_numbers(self) -> str:
        pairs = [
            pair
            for one, other in zip(self.before.ranks, self.after.ranks, strict=True)
            for pair in zip(one.losses, other.losses, strict=False)
        ]
        if any(one is not None and other is None for one, other in pairs):
            raise TrainsDifferently("its loss is no longer finite")
        if not (finite := [(one, other) for one, other in pairs if one is not None and other is not None]):
            return "no loss to compare"
        scale = statistics.fmean(abs(one) for one, _ in finite) or 1
        rise = statistics.fmean(other - one for one, other in finite) / scale
        # Other batches have another loss, even for the same weights.
        if rise > MAX_LOSS_RISE and not any(change.regroups_samples for change in self.changes):
            raise TrainsDifferently(f"its mean loss is {wording.percent(rise)} higher")
        if abs(rise) < ROUNDING:
            return f"a mean loss within {ROUNDING:.1%}"
        return f"a mean loss that is {abs(rise):.1%} {'higher' if rise > 0 else 'lower'}"


def same_training(before: Notes, after: Notes, again: Callable[[], Notes], changes: Sequence[Change]) -> str:
    """What was found to be equal, as a sentence. Raises TrainsDifferently.

    `again` is called only where the two differ, to see whether the job repeats itself at all.
    """
    if any(rank.dataset_changes for rank in after.ranks):
        raise TrainsDifferently(
            "the script changes its data set between epochs, which persistent workers miss"
        )
    if after.repeats_draws and not before.repeats_draws:
        raise TrainsDifferently(
            "workers would repeat the same random draws, since each starts from one state of a generator"
        )
    check = _Check(before, after, again, changes)
    samples, has_equal_batches = check.samples()
    found = [samples]
    if any(change.changes_numbers for change in changes):
        found.append(check.changed_numbers())
    elif has_equal_batches:
        found.append(check.numbers())
    draws = after.draws and any(change.moves_draws for change in changes)
    return f"It has {' and '.join(found)}." + " Only the random draws of loading change." * draws


def _passes(before: Notes, after: Notes) -> Iterator[tuple[Pass, Pass]]:
    for one, other in zip(before.ranks, after.ranks, strict=True):
        yield from (
            pair for pair in zip(one.passes, other.passes, strict=False) if any(own.batches for own in pair)
        )


def _agree(one: Sequence[object], other: Sequence[object]) -> bool:
    return all(first == second for first, second in zip(one, other, strict=False))


def _is_split_anew(one: Pass, other: Pass) -> bool:
    return max(one.workers, 1) != max(other.workers, 1)


def _ends_differ(one: Pass, other: Pass) -> bool:
    """Whether two passes differ in length, allowing for each worker of a stream to end with a short batch."""
    spare = max(one.workers, other.workers) - 1 if one.is_stream and _is_split_anew(one, other) else 0
    more = len(other.batches) - len(one.batches)
    return (one.has_ended and more > spare) or (other.has_ended and -more > spare)


def _repeats(notes: Notes) -> float:
    """The share of a stream's samples that have come before in the same pass, on any rank."""
    repeated = total = 0
    for passes in zip(*(rank.passes for rank in notes.ranks), strict=False):
        samples = [sample for one in passes for sample in one.samples]
        repeated, total = repeated + len(samples) - len(set(samples)), total + len(samples)
    return repeated / max(total, 1)


def _differences(one: Sequence[float | None], other: Sequence[float | None]) -> list[float]:
    """The difference of each pair of values, as a share of the larger one."""
    found = []
    for first, second in zip(one, other, strict=False):
        if first is None or second is None:
            found.append(float(first is not second))
        else:
            found.append(abs(first - second) / (max(abs(first), abs(second)) or 1))
    return found
