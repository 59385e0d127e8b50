"""How numbers, ranks and users' names are written, wherever text is made."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

# More than this many ranks or names are counted rather than listed.
MAX_LISTED = 6
# A cost's interval is shown where it is wider than both of these: a share of the run, and one of the cost.
WIDE, WIDE_FOR_ITS_COST = 0.04, 0.25


def percent(share: float) -> str:
    return f"{round(100 * share)}%" if math.isfinite(share) else "-"


def price(cost: float, low: float | None, high: float | None, bound: str | None = None) -> str:
    """ "38%", "at least 38%", or "12% (7 to 18%)" where the interval is wide."""
    text = " ".join(filter(None, [bound, percent(cost)]))
    if low is None or high is None or high - low <= max(WIDE, WIDE_FOR_ITS_COST * cost):
        return text
    return f"{text} ({percent(low).rstrip('%')} to {percent(high)})"


def milliseconds(ms: float) -> str:
    if ms >= 9_999.5:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:,.0f} ms" if ms >= 9.95 else f"{ms:.1f} ms"


def unit_of(seconds: float) -> tuple[str, int]:
    """The unit that suits a time, and its length in seconds."""
    units = (("days", 86_400), ("h", 3600), ("min", 60))
    return next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))


def duration(seconds: float) -> str:
    unit, length_s = unit_of(seconds)
    count = seconds / length_s
    return f"{count:,.{0 if count >= 9.95 else 1}f} {unit}"


def _scaled(value: float, units: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g} {units[power]}"


def size(bytes_: float) -> str:
    return _scaled(bytes_, ("bytes", "kB", "MB", "GB", "TB"))


def rate(bits_per_s: float) -> str:
    return _scaled(bits_per_s, ("bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"))


def flops(per_s: float) -> str:
    return _scaled(per_s, [f"{prefix}FLOP/s" for prefix in ("", *"kMGTPE")])


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[str]) -> str:
    """ "a", "a and b", "a, b and c", with the rest counted where there are many."""
    words = list(items)
    if len(words) > MAX_LISTED:
        words = [*words[: MAX_LISTED - 1], f"{len(words) - MAX_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def first_of(names: Sequence[str], count: int) -> str:
    """Like `listed`, where only the first `names` of so many are known."""
    return listed([*names[:-1], f"{count - len(names) + 1:,} more"] if count > len(names) else names)


def spans(numbers: Iterable[int]) -> list[str]:
    """[0, 1, 2, 5] as ["0-2", "5"]."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]


@lru_cache(maxsize=256)
def cores_in(mask: str) -> frozenset[int]:
    """The cores that a mask such as "0-3,8" holds."""
    ends = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", mask)
    return frozenset(core for first, last in ends for core in range(int(first), int(last or first) + 1))


def core_count(mask: str) -> int:
    return len(cores_in(mask))


def ranks(numbers: Sequence[int]) -> str:
    """ "rank 3", "ranks 0 and 1", "ranks 0-7 and 12"."""
    parts = spans(numbers) if len(numbers) > 2 else map(str, sorted(numbers))
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {listed(parts)}"


def agree(subjects: Sequence[object], singular: str, plural: str = "") -> str:
    """The form of a verb that goes with `subjects`. The plural defaults to dropping the final s."""
    return singular if len(subjects) == 1 else plural or singular[:-1]


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
