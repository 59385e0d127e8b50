"""Puts a finding's evidence into words and units. The report's JSON keeps the keys and the plain numbers."""

import re
from collections.abc import Callable, Mapping, Sized
from typing import Any

from ..records import wording

# Evidence may list a thousand ranks. The report's JSON has all of it.
MAX_LENGTH = 300

Format = Callable[[Any], str]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _times(ratio: float) -> str:
    return f"{_number(ratio)} times"


def _milliseconds(ms: float) -> str:
    return f"{ms:.2g} ms" if abs(ms) < 1 else wording.milliseconds(ms)


# The end of a key gives its unit, in a user's own rule too. The first one that fits counts.
UNITS: dict[str, Format] = {
    "bits_per_s": wording.rate,
    "per_s": lambda rate: f"{_number(rate)} a second",
    "bytes_per_step": lambda size: f"{wording.size(size)} a step",
    "ms_per_step": lambda ms: f"{_milliseconds(ms)} a step",
    "per_step": lambda count: f"{_number(count)} a step",
    "bytes": wording.size,
    "gflops": lambda gflops: wording.flops(1e9 * gflops),
    "us": lambda us: f"{_number(us)} us",
    "ms": _milliseconds,
    "s": wording.duration,
    "share": wording.percent,
    "ratio": _times,
}
# These keys do not end in their unit.
FORMATS: dict[str, Format] = {
    **dict.fromkeys(("cost_alone", "cost_now", "cost_if_shared", "cost_while_it_lasted"), wording.percent),
    **dict.fromkeys(("bubble", "device_busy"), wording.percent),
    "seconds_left": wording.duration,
    "load": _times,
}
RANK_LISTS = ("waiting", "elsewhere", "silent", "finished", "failed", "absent", "groups")
BY_RANK = ("RANK", "repeated_by_workers")
# The values of these keys are fixed names with hyphens, such as "split-twice".
KINDS = ("kind", "kinds", "cause", "reasons")
# These keys do not read as words once their unit is taken off.
LABELS = {
    "RANK": "the variable RANK",
    "absent": "never heard from",
    "accumulation": "accumulation to try",
    "after_ms": "a step now",
    "asked": "ranks asked for",
    "before_ms": "a step before",
    "bits_per_s": "speed",
    "blocked_ms": "blocked, in a step",
    "bytes": "size",
    "bytes_per_step": "amount",
    "certain": "death confirmed",
    "clock_share": "clock, of its usual speed",
    "comm_ms": "communication in a step",
    "cost_alone": "gain of fixing only this, while it lasts",
    "cost_if_shared": "gain of sharing the work evenly",
    "count": "parameters affected",
    "data_ms": "waiting for data in a step",
    "device_busy": "GPU busy",
    "elsewhere": "not in a collective",
    "gc_ms": "garbage collection in a step",
    "gflops": "matrix products",
    "gradient_bytes": "gradients",
    "grows": "what grows",
    "idle_in": "GPU idle in",
    "idle_ms": "GPU idle in a step",
    "idle_s": "no progress for",
    "input_ratio": "inputs, against the peers'",
    "input_size_correlation": "correlation with input size",
    "job_s": "whole job",
    "late_ms": "late by",
    "late_share": "late steps",
    "limit_bytes": "size of the limit",
    "load": "tokens, against an even share",
    "longest_ms": "longest",
    "lost_ms": "lost in a step",
    "mean_ms": "mean in a step",
    "missing": "missing ranks",
    "most_often_last_share": "steps in which one rank is last",
    "now_ms": "a step now",
    "on": "blocked",
    "on_host": "GPU waits for its host",
    "other_batches_ms": "later batches",
    "others_bits_per_s": "speed of the others",
    "peers_bits_per_s": "speed of the peers",
    "peers_gflops": "matrix products of the peers",
    "peers_latency_us": "latency of the peers",
    "peers_ms": "time on the peers",
    "rank_ms": "time on the culprit",
    "rated_bits_per_s": "rated speed",
    "ratio": "against before",
    "received_bytes": "received in a step, by rank",
    "run_queue_share": "waiting for a core",
    "saved_share": "validation time to save",
    "saving_ms": "a step while saving",
    "saving_share": "steps while saving",
    "seconds_left": "time left",
    "seen_share": "data that is seen",
    "share": "share of a step",
    "silent": "no longer answering",
    "slope_ms_per_step": "grows by",
    "stages_ms": "time of each stage",
    "start_up_s": "start-up",
    "thread_share": "other thread holds the GIL",
    "usual_ms": "a usual step",
    "uuid": "device id",
    "wait_ticks_per_byte": "port's waiting ticks a byte",
    "world_size": "ranks",
}


def in_words(evidence: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A label and a value for each entry. Entries that are unknown or empty are left out."""
    entries = [_entry(str(key), value) for key, value in evidence.items() if not _is_empty(value)]
    return [(label, text if len(text) <= MAX_LENGTH else f"{text[:MAX_LENGTH]}…") for label, text in entries]


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and not len(value))


def _entry(key: str, value: object) -> tuple[str, str]:
    unit = next((unit for unit in UNITS if re.search(f"(^|_){unit}$", key)), "")
    stem = key.removesuffix(f"_{unit}") if unit else key
    return LABELS.get(key, stem.replace("_", " ")), _text(
        key, value, FORMATS.get(key) or UNITS.get(unit, _number)
    )


def _text(key: str, value: object, number: Format) -> str:
    if isinstance(value, dict):
        return _joined([f"{_name(key, name)}: {_text('', item, number)}" for name, item in value.items()])
    if isinstance(value, list | tuple):
        if key in RANK_LISTS and value and all(type(item) is int for item in value):
            return wording.ranks(value)
        if all(isinstance(item, dict) for item in value):
            return _joined([", ".join(map(" ".join, in_words(item))) for item in value], "; ")
        return _joined([_text(key, item, number) for item in value], "; " if key in RANK_LISTS else ", ")
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "unknown"}[value]
    if isinstance(value, int | float):
        return number(value)
    return re.sub("[-_]", " ", str(value)) if key in KINDS else str(value)


def _name(key: str, name: object) -> str:
    return f"rank {name}" if key in BY_RANK else str(name)


def _joined(texts: list[str], between: str = ", ") -> str:
    shown, more = between.join(texts[: wording.MAX_LISTED]), len(texts) - wording.MAX_LISTED
    return f"{shown} and {more:,} more" if more > 0 else shown or "none"
