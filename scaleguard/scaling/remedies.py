"""Where adding ranks stops paying, and what would reach a target efficiency."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from msgspec import Struct

from .step_model import Network, fill_hosts, predict
from .workload import Workload

# Added ranks pay while each does at least this share of what the earlier ones do.
PAYING_SHARE = 0.25
# The search for the limit goes this far, or to the largest size that was asked for.
SEARCHED_RANKS = 1024
# A remedy that needs more than this many times the present setting is not offered.
MAX_FACTOR = 2**14
HALVINGS = 40
# From this share of the step on, slow ranks are what to fix. A batch or an accumulation that would make up
# for them only by being over so many times the present one is then not offered.
SLOW_RANKS_SHARE, MAX_FACTOR_WITH_SLOW_RANKS = 0.03, 8


class Limit(Struct, frozen=True, kw_only=True):
    """Going from `ranks` to `next_ranks` is the first growth that does not pay."""

    ranks: int
    next_ranks: int
    speedup: float  # of that growth
    pays_again_at: int | None  # the first size that is well ahead of both, if any


class Remedies(Struct, frozen=True, kw_only=True):
    """Settings that each reach the target efficiency by themselves. A field is None where no value would."""

    batch_factor: float | None
    batch_size: int | None  # per rank; None too where the batch size is unknown
    accumulation: int | None
    bandwidth_bits_per_s: float | None
    efficiency_with_16_bit: float | None  # of gradients half the size; None where they have 16 bits already
    efficiency_without_slow_ranks: float | None = None  # None where no rank is always slower
    can_accumulate: bool = True  # It is False under manual optimization.


def find_limit(work: Workload, network: Network, capacities: Sequence[int], largest: int) -> Limit | None:
    """The first growth that does not pay, if any. Ranks double up to a full host, and then hosts double."""
    sizes = [1]
    while sizes[-1] < max(largest, SEARCHED_RANKS):
        sizes.append(min(2 * sizes[-1], capacities[0]) if sizes[-1] < capacities[0] else 2 * sizes[-1])
    pace = {ranks: ranks / predict(work, network, fill_hosts(ranks, capacities)).ms for ranks in sizes}
    for ranks, more in pairwise(sizes):
        speedup = pace[more] / pace[ranks]
        if speedup - 1 < PAYING_SHARE * (more / ranks - 1):
            well_ahead = (1 + PAYING_SHARE) * max(pace[ranks], pace[more])
            again = (size for size in sizes if size > more and pace[size] >= well_ahead)
            return Limit(
                ranks=ranks, next_ranks=more, speedup=round(speedup, 4), pays_again_at=next(again, None)
            )
    return None


def find_remedies(work: Workload, network: Network, hosts: Sequence[int], target: float) -> Remedies:
    def reaches(work: Workload, network: Network = network) -> bool:
        return predict(work, network, hosts).efficiency >= target

    def faster(factor: float) -> Network:
        if len(hosts) == 1:
            return replace(network, within=network.within.scaled(factor))
        return replace(network, between=network.between.scaled(factor))

    slow_ms, step = work.slow_ranks_ms(sum(hosts)), predict(work, network, hosts)
    has_slow_ranks = slow_ms >= SLOW_RANKS_SHARE * (step.ms - step.comm_ms)
    most = MAX_FACTOR_WITH_SLOW_RANKS if has_slow_ranks else MAX_FACTOR
    batch = least_factor(lambda factor: reaches(work.with_batch(factor)), high=most)
    steps = least_factor(
        lambda factor: reaches(work.with_accumulation(work.accumulation * factor)), high=most
    )
    halved = predict(work.with_gradients(work.gradient_bytes / 2), network, hosts)
    link = least_factor(lambda factor: reaches(work, faster(factor)))
    wire = network.within if len(hosts) == 1 else network.between
    return Remedies(
        batch_factor=batch and _rounded_up(batch),
        batch_size=math.ceil(batch * work.batch_size) if batch and work.batch_size else None,
        accumulation=math.ceil(steps * work.accumulation) if steps and work.can_accumulate else None,
        bandwidth_bits_per_s=link and _rounded_up(link * wire.bits_per_s),
        efficiency_with_16_bit=None if work.is_16_bit else round(halved.efficiency, 4),
        efficiency_without_slow_ranks=round(work.own_ms / max(step.ms - slow_ms, work.own_ms), 4)
        if has_slow_ranks
        else None,
        can_accumulate=work.can_accumulate,
    )


def least_factor(enough: Callable[[float], bool], low: float = 1.0, high: float = MAX_FACTOR) -> float | None:
    """The least value from `low` to `high` that is `enough`, where more is never worse."""
    if not enough(high):
        return None
    for _ in range(HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def _rounded_up(value: float) -> float:
    """Rounds up to the three figures that are printed, so that the printed value reaches the target."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return float(f"{math.ceil(value / unit) * unit:.3g}")
