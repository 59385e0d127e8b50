"""Reads rates, sizes, times, shares and rank counts as people type them. It never guesses bits or bytes."""

import re
import unicodedata
from collections.abc import Iterable

from ..errors import ScaleGuardError
from ..records.meta import MAX_WORLD_SIZE

# Outside these bounds a figure is a typing error, and the arithmetic would overflow.
MIN_BITS_PER_S, MAX_BITS_PER_S = 1.0, 1e18
MAX_BYTES, MAX_MS = 1e15, 1e9

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "kilo": 1, "mega": 2, "giga": 3, "tera": 4}
_NUMBER = re.compile(r"\+?(?P<number>(?:\d[\d_]*[.,]?\d*|\.\d+)(?:e[+-]?\d+)?) ?(?P<unit>.*)", re.IGNORECASE)
_DATA = re.compile(
    r"(?P<prefix>kilo|mega|giga|tera|[kmgt]|)(?P<binary>i?) ?(?P<noun>bits?|bytes?|be|b|e)"
    r"(?P<per> ?(?:/|per) ?(?:s|sec|second)|ps|)",
    re.IGNORECASE,
)
_MS_PER = {"ns": 1e-6, "us": 1e-3, "μs": 1e-3, "ms": 1.0, "s": 1e3}
_TIME_WORDS = {
    "nano": "n",
    "micro": "u",
    "milli": "m",
    "seconds": "s",
    "second": "s",
    "secs": "s",
    "sec": "s",
}


def read_rate(text: object, name: str = "the bandwidth") -> float:
    """Bits per second, from "1Gbit", "10 Gbps", "94 Mbits/sec", "25GbE" or "1.2GB/s"."""
    advice = "write bits as in 10Gbit or 10 Gbps, and bytes as in 1.2GB/s"
    number, unit = _split(text, name, advice)
    if not (match := _DATA.fullmatch(unit)):
        raise _refusal(name, text, "does not say bits or bytes", advice)
    noun, per = match["noun"], match["per"]
    if noun in ("b", "B"):
        # The case of "b" is trusted only if the rest is cased carefully. A "1GB network" is a gigabit one.
        careless = (noun == "b" and match["prefix"].islower() and per != "ps") or per == "PS"
        if careless or (noun == "B" and not per):
            raise _refusal(name, text, "could be bits or bytes", advice)
    in_bytes = noun == "B" or noun.lower().startswith("byte")
    bits_per_s = number * _scale(match) * (8 if in_bytes else 1)
    if not MIN_BITS_PER_S <= bits_per_s <= MAX_BITS_PER_S:
        raise _refusal(name, text, "is not a rate that a link can have", advice)
    return bits_per_s


def read_size(text: object, name: str = "the gradient size") -> float:
    """Bytes, from "102MB", "97.3 MiB" or "816 Mbit"."""
    advice = "write it as in 102MB or 1.5 GiB"
    number, unit = _split(text, name, advice)
    match = _DATA.fullmatch(unit)
    if not match or match["per"] or match["noun"].lower() in ("be", "e"):
        raise _refusal(name, text, "is not in bytes", advice)
    if match["noun"] == "b" and match["prefix"].isupper():
        raise _refusal(name, text, "could be bits or bytes", advice)
    bytes_ = number * _scale(match) / (8 if match["noun"].lower().startswith("bit") else 1)
    if not 1 <= bytes_ <= MAX_BYTES:
        raise _refusal(name, text, "is not a size that gradients can have", advice)
    return bytes_


def read_ms(text: object, name: str = "the latency") -> float:
    """Milliseconds, from "50us", "0.2 ms" or "1 second"."""
    advice = "write it as in 50us or 0.2ms"
    number, unit = _split(text, name, advice)
    unit = unit.lower()
    for word, short in _TIME_WORDS.items():
        unit = unit.replace(word, short)
    if unit not in _MS_PER or number * _MS_PER[unit] > MAX_MS:
        raise _refusal(name, text, "is not a time", advice)
    return number * _MS_PER[unit]


def read_share(text: object, name: str) -> float:
    """A share from 0 to 1, from "90%" or 0.9."""
    advice = "write it as in 90% or 0.9"
    number, unit = _split(text, name, advice, needs_unit=False)
    share = number / 100 if unit == "%" else number
    if unit not in ("", "%") or share > 1:
        raise _refusal(name, text, "is not a share from 0 to 100%", advice)
    return share


def read_hosts(text: object, name: str) -> tuple[int, ...]:
    """Ranks by host, from "8" or "4+4+8"."""
    parts = [part.strip() for part in str(text).split("+")]
    if not all(re.fullmatch("[0-9]{1,9}", part) and int(part) for part in parts):
        raise _refusal(
            name, text, "is not a number of ranks", "write one from 1 up, or one for each host: 4+4+8"
        )
    if sum(counts := tuple(map(int, parts))) > MAX_WORLD_SIZE:
        raise _refusal(name, text, "is too large", f"the limit is {MAX_WORLD_SIZE:,} ranks")
    return counts


def read_sizes(ranks: int | str | Iterable[int | str]) -> list[tuple[int, ...]]:
    """World sizes, from "2,4,4+4+8" or a list. A size with a plus sign gives each host's ranks."""
    if isinstance(ranks, str) or not isinstance(ranks, Iterable):
        ranks = re.findall(r"[^,;\s]+", re.sub(r"\s*\+\s*", "+", str(ranks)))
    if not (sizes := [read_hosts(size, "the world size") for size in ranks]):
        raise ScaleGuardError("there is no world size to forecast; write them as in --ranks 2,4,8")
    return sizes


def _split(text: object, name: str, advice: str, needs_unit: bool = True) -> tuple[float, str]:
    # NFKC turns the micro sign, and the no-break space of pasted text, into their plain forms.
    match = _NUMBER.fullmatch(" ".join(unicodedata.normalize("NFKC", str(text)).split()))
    if not match:
        raise _refusal(name, text, "does not start with a number of 0 or more", advice)
    if re.search(r",\d{3}$", match["number"]) or match["unit"][:1] in (".", ","):
        raise _refusal(name, text, "has a separator that could mean thousands or decimals", "leave it out")
    if needs_unit and not match["unit"]:
        raise _refusal(name, text, "has no unit", advice)
    return float(match["number"].replace("_", "").replace(",", ".")), match["unit"]


def _scale(match: re.Match[str]) -> float:
    return float((1024 if match["binary"] else 1000) ** _PREFIXES[match["prefix"].lower()])


def _refusal(name: str, text: object, why: str, advice: str) -> ScaleGuardError:
    return ScaleGuardError(f"{name} {str(text)!r} {why}: {advice}")
