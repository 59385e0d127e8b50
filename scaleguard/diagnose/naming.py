"""Decides to which function in a stack its time is attributed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..analyse.functions import Samples, Stack, Time
from ..records.phases import VALIDATION
from ..records.stacks import Frame

# Code counts as not run elsewhere if it takes less than this share of its time there: a call that returns at
# once is still sampled now and then.
STRAY_SHARE = 0.03

Key = tuple[str, str, int]


@dataclass
class Named:
    """A function with the time that is attributed to it."""

    time: Time = field(default_factory=Time)
    lines: Counter[Frame] = field(default_factory=Counter)  # microseconds in each
    callers: Counter[Frame] = field(default_factory=Counter)

    @property
    def frame(self) -> Frame:
        return self.lines.most_common(1)[0][0]

    @property
    def caller(self) -> Frame | None:
        """The user's function that calls it most.

        A script's top level is skipped, since it calls everything.
        """
        return next((one for one, _ in self.callers.most_common(1) if one.function != "<module>"), None)

    @property
    def with_caller(self) -> str:
        return ", called from ".join(map(str, filter(None, [self.frame, self.caller])))


def by_function(
    stacks: dict[Stack, Time], elsewhere: Iterable[dict[Stack, Time]], only_new: bool
) -> list[Named]:
    """The functions that `stacks` spend their time in, the largest first.

    A stack's time goes to the user's innermost function that does not run `elsewhere`, so that a helper which
    everything calls is passed over for its caller. Failing that it goes to the innermost such line, and then
    to the library's. A stack with nothing new in it is left out under `only_new`.
    """
    here, there = _inclusive_ms([stacks]), _inclusive_ms(elsewhere)
    found: dict[Key, Named] = {}
    for stack, time in stacks.items():
        # Stacks are cut to their innermost frames. So an outer frame that is missing from `elsewhere` may
        # only have been cut off there, and is skipped.
        known = next((at for at, frame in enumerate(stack) if frame.own and there[_key(frame)]), 0)
        own = [frame for frame in reversed(stack[known:]) if frame.own]
        candidates = [(frame, 0) for frame in own] + [(frame, frame.line) for frame in own]
        candidates += [(frame, 0) for frame in stack if not frame.own]
        new = (f for f, line in candidates if there[key := _key(f, line)] <= STRAY_SHARE * here[key])
        if (frame := next(new, None if only_new or not stack else stack[-1])) is None:
            continue
        named = found.setdefault(_key(frame), Named())
        named.time.add(time)
        named.lines[frame] += round(1000 * time.ms)
        if (at := stack.index(frame)) and stack[at - 1].own:
            named.callers[stack[at - 1]] += round(1000 * time.ms)
    return sorted(found.values(), key=lambda named: -named.time.ms)


def other_phases(samples: Samples, phase: int | None) -> list[dict[Stack, Time]]:
    """The stacks of all phases but `phase` and validation.

    Validation runs the model's code too, which would make that code look like a shared helper.
    """
    return [stacks for other, stacks in samples.by_phase.items() if other not in (phase, VALIDATION)]


def _key(frame: Frame, line: int = 0) -> Key:
    return frame.function, frame.file, line


def _inclusive_ms(tables: Iterable[dict[Stack, Time]]) -> dict[Key, float]:
    """The time under each function and under each line."""
    ms: dict[Key, float] = defaultdict(float)
    for stacks in tables:
        for stack, time in stacks.items():
            for key in {_key(frame, line) for frame in stack for line in (0, frame.line)}:
                ms[key] += time.ms
    return ms
