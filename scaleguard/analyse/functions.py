"""Adds a run's stack samples up, by rank, by steps and by function."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from ..records.stacks import Frame, Period, Profile

# Ranks that are queried together run the same code, so only this many of their profiles are read.
MAX_RANKS = 4
# A profile's period counts for a range of steps if at least this share of it lies in that range.
MIN_OVERLAP = 0.3

Stack = tuple[Frame, ...]
_DECODER = msgspec.msgpack.Decoder(Profile)


class Profiles(Mapping[int, Profile]):
    """The ranks' profiles as they arrived. Each is decoded when it is first read."""

    def __init__(self, encoded: dict[int, bytes]) -> None:
        self.decoded: dict[int, Profile] = {}
        self._encoded = encoded

    def __getitem__(self, rank: int) -> Profile:
        if rank not in self.decoded:
            self.decoded[rank] = _DECODER.decode(self._encoded[rank])
        return self.decoded[rank]

    def __contains__(self, rank: object) -> bool:
        return rank in self._encoded

    def __iter__(self) -> Iterator[int]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)


def those_read(profiles: Mapping[int, Profile]) -> dict[int, Profile]:
    """The profiles that a diagnosis has looked at, which are all that it needs to be made again."""
    return dict(profiles.decoded if isinstance(profiles, Profiles) else profiles)


@dataclass(slots=True)
class Time:
    """What some samples add up to."""

    ms: float = 0.0  # in a mean step of one rank
    samples: float = 0.0
    in_python: float = 0.0
    interrupted: float = 0.0
    running: float = 0.0
    blocked: float = 0.0

    def add(self, other: "Time") -> None:
        self.ms += other.ms
        self.samples += other.samples
        self.in_python += other.in_python
        self.interrupted += other.interrupted
        self.running += other.running
        self.blocked += other.blocked


@dataclass
class Samples:
    by_phase: dict[int, dict[Stack, Time]] = field(default_factory=dict)
    # The sampler watched so many steps. A rank that mostly waits in collectives may have no sample in them.
    steps: int = 0

    def total(self, phase: int) -> Time:
        total = Time()
        for time in self.by_phase.get(phase, {}).values():
            total.add(time)
        return total


def samples_of(
    profiles: Mapping[int, Profile], ranks: Iterable[int], first_step: int = 1, last_step: int | None = None
) -> Samples:
    """The samples of `ranks` from about `first_step` to `last_step`."""
    chosen = [profiles[rank] for rank in islice((rank for rank in ranks if rank in profiles), MAX_RANKS)]
    periods = [
        (profile, p) for profile in chosen for p in profile.periods if _overlaps(p, first_step, last_step)
    ]
    samples = Samples(steps=sum(period.steps for _, period in periods))
    steps = max(samples.steps, 1)
    for profile, period in periods:
        frames = dict(enumerate(profile.frames))
        for one in period.stacks:
            stack = tuple([frames[index] for index in one.frames if index in frames])
            time = Time(one.ms / steps, one.samples, one.in_python, one.interrupted, one.running, one.blocked)
            if (known := samples.by_phase.setdefault(one.phase, {}).setdefault(stack, time)) is not time:
                known.add(time)
    for stacks in samples.by_phase.values():
        _share_out_missed(stacks)
    return samples


def _overlaps(period: Period, first_step: int, last_step: int | None) -> bool:
    stop = period.first_step + period.steps
    inside = min(stop, stop if last_step is None else last_step + 1) - max(period.first_step, first_step)
    return inside >= MIN_OVERLAP * period.steps


def _share_out_missed(stacks: dict[Stack, Time]) -> None:
    """Distributes the samples that have no stack among the stacks that the sampler did interrupt.

    Those samples were of Python code that had ended before the sampler could read the stack.
    """
    if () in stacks and (seen := sum(time.interrupted for time in stacks.values())):
        missed = stacks.pop(())
        for time in stacks.values():
            part = time.interrupted / seen
            time.add(Time(missed.ms * part, missed.samples * part, missed.samples * part))
