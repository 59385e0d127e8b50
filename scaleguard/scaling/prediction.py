"""A forecast as users get it, made from a workload and its links."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from ..records import wording
from .networks import Links
from .remedies import SEARCHED_RANKS, Limit, Remedies, find_limit, find_remedies
from .step_model import SCHEMES, Network, extremes, fill_hosts, predict, reduction_cost
from .workload import Workload

FORECAST_FORMAT = 1
DEFAULT_TARGET = 0.9


class Range(Struct, frozen=True, kw_only=True):
    """Each figure's lowest and highest value."""

    step_ms: tuple[float, float]
    samples_per_s: tuple[float, float] | None
    efficiency: tuple[float, float]


class Scheme(Struct, frozen=True, kw_only=True):
    transfer_ms: float  # the bytes of one whole reduction, without latency or overlap
    step_ms: float
    samples_per_s: float | None
    efficiency: float


class Prediction(Struct, frozen=True, kw_only=True):
    """One world size. The figures are those of ring all-reduce."""

    ranks: int
    hosts: int
    layout: str  # hosts times ranks, as in "2x4+1x8"
    step_ms: float
    samples_per_s: float | None  # None where the batch size is unknown
    speedup: float  # over one rank
    efficiency: float
    comm_ms: float
    wait_ms: float
    crowding_ms: float = 0.0  # what sharing a host's cores adds to the step
    range: Range
    schemes: dict[str, Scheme]
    to_reach_target: Remedies | None  # None where the target is reached


class Forecast(Struct, frozen=True, kw_only=True):
    """Predicted scaling, with the batch per rank held fixed. `forecasts` is in the order asked for."""

    format: int = FORECAST_FORMAT
    verdict: str
    forecasts: list[Prediction]
    stops_paying: Limit | None
    target_efficiency: float
    one_rank_step_ms: float
    gradient_bytes: int
    bandwidth_bits_per_s: float | None  # between hosts
    latency_us: float | None
    assumptions: list[str]


def make_forecast(
    work: Workload,
    links: Links,
    sizes: Sequence[tuple[int, ...]],
    *,
    servers: int | None = None,
    target: float = DEFAULT_TARGET,
    assumptions: Sequence[str] = (),
) -> Forecast:
    network = links.network(servers)
    predictions = [_prediction(work, network, place(size, links), target) for size in sizes]
    largest = max(predictions, key=lambda prediction: prediction.ranks)
    capacities = max(sizes, key=sum) if all(len(size) > 1 for size in sizes) else links.capacities
    limit = find_limit(work, network, capacities, largest.ranks)
    return Forecast(
        verdict=f"{_outlook(largest)}. {_limit_text(limit, largest.ranks, links)}{_held_back(work, largest)}",
        forecasts=predictions,
        stops_paying=limit,
        target_efficiency=target,
        one_rank_step_ms=_figure(work.own_ms),
        gradient_bytes=round(work.gradient_bytes),
        bandwidth_bits_per_s=_figure(links.between.bits_per_s) if links.between else None,
        latency_us=_figure(1000 * links.between.latency_ms) if links.between else None,
        assumptions=list(assumptions),
    )


def place(size: tuple[int, ...], links: Links) -> tuple[int, ...]:
    """Places the ranks on hosts, unless the user has said how many each host gets."""
    return size if len(size) > 1 else fill_hosts(size[0], links.capacities)


def _outlook(prediction: Prediction) -> str:
    pace = (
        f"{prediction.speedup:.2f} times" if prediction.speedup < 10 else f"{prediction.speedup:,.1f} times"
    )
    return (
        f"{wording.count(prediction.ranks, 'rank')} on {wording.count(prediction.hosts, 'host')} would give "
        f"{pace} the throughput of one, at {wording.percent(prediction.efficiency)} efficiency"
    )


def _held_back(work: Workload, largest: Prediction) -> str:
    """Names a limit that no link, batch or accumulation would lift."""
    lost_ms = largest.step_ms - work.own_ms
    if largest.efficiency >= DEFAULT_TARGET:
        return ""
    if work.cores and largest.crowding_ms >= lost_ms / 2:
        return f" The ranks of a host share its {work.cores.text}."
    return " Most of the loss is waiting for slow ranks." * (work.slow_ranks_ms(largest.ranks) >= lost_ms / 2)


def _limit_text(limit: Limit | None, largest: int, links: Links) -> str:
    if limit is None and links.between is None:
        return "Adding ranks pays for as many as one host can run; for more hosts, give --bandwidth."
    if limit is None:
        return f"Adding ranks pays up to {max(largest, SEARCHED_RANKS):,} at least."
    text = (
        f"Adding ranks stops paying after {limit.ranks:,}: {limit.next_ranks:,} give "
        f"{limit.speedup:.2f} times that throughput"
    )
    return text + (
        f", and it takes {limit.pays_again_at:,} to get well ahead." if limit.pays_again_at else "."
    )


def _prediction(work: Workload, network: Network, hosts: tuple[int, ...], target: float) -> Prediction:
    ranks = sum(hosts)

    def samples_per_s(step_ms: float) -> float:
        return _figure(1000 * ranks * (work.batch_size or 0) / step_ms)

    def efficiency(step_ms: float) -> float:
        return _figure(min(work.own_ms / step_ms, 1.0))

    def scheme(name: str) -> Scheme:
        step, (_, ms_per_byte) = predict(work, network, hosts, name), reduction_cost(network, hosts, name)
        return Scheme(
            transfer_ms=_figure(ms_per_byte * work.gradient_bytes),
            step_ms=_figure(step.ms),
            samples_per_s=samples_per_s(step.ms) or None,
            efficiency=efficiency(step.ms),
        )

    step, (quick, slow) = predict(work, network, hosts), extremes(work, network, hosts)
    return Prediction(
        ranks=ranks,
        hosts=len(hosts),
        layout=_layout(hosts),
        step_ms=_figure(step.ms),
        samples_per_s=samples_per_s(step.ms) or None,
        speedup=_figure(ranks * step.efficiency),
        efficiency=efficiency(step.ms),
        comm_ms=_figure(step.comm_ms),
        wait_ms=_figure(step.wait_ms),
        crowding_ms=_figure(step.crowding_ms),
        range=Range(
            step_ms=(_figure(quick), _figure(slow)),
            samples_per_s=(samples_per_s(slow), samples_per_s(quick)) if work.batch_size else None,
            efficiency=(efficiency(slow), efficiency(quick)),
        ),
        schemes={name: scheme(name) for name in SCHEMES},
        to_reach_target=find_remedies(work, network, hosts, target) if step.efficiency < target else None,
    )


def _layout(hosts: Sequence[int]) -> str:
    runs = ((len(list(equal)), ranks) for ranks, equal in groupby(hosts))
    return "+".join(f"{count}x{ranks}" for count, ranks in runs)


def _figure(value: float) -> float:
    return float(f"{value:.6g}")
