"""Predicts step time, throughput and efficiency at other world sizes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from ..analyse.run import Run
from ..errors import ScaleGuardError
from ..records import wording
from ..records.links import ProbeResult
from ..records.meta import MAX_WORLD_SIZE
from ..records.phases import COMM
from ..storage.reader import RunFolder
from . import networks, quantities
from .job_runs import JobRuns, learned, read_job
from .networks import Links
from .prediction import DEFAULT_TARGET, Forecast, make_forecast, place
from .remedies import SLOW_RANKS_SHARE
from .spread import MIN_ROUNDS, normal_spread
from .step_model import Wire, predict
from .workload import Workload, plain_workload, run_workload

__all__ = ["Forecast", "forecast_run", "forecast_scaling", "summary_line"]

# Plain numbers outside these bounds are typing errors, and would overflow the arithmetic.
SMALLEST, LARGEST = 1e-6, 1e12
# Without `ranks`, the run's size doubles this many times.
DOUBLINGS = 4


def forecast_scaling(
    run: str | os.PathLike[str] | RunFolder | Run | JobRuns | None = None,
    ranks: int | str | Iterable[int | str] | None = None,
    *,
    bandwidth: str | None = None,
    line_rate: bool = False,
    latency: str | None = None,
    probe: str | os.PathLike[str] | ProbeResult | None = None,
    ranks_per_host: int | str | None = None,
    cores_per_host: float | None = None,
    local_bandwidth: str | None = None,
    servers: int | None = None,
    step_ms: float | None = None,
    samples_per_s: float | None = None,
    gradient_size: str | None = None,
    batch_size: float | None = None,
    accumulation: int | None = None,
    spread: str | float | None = None,
    target_efficiency: str | float = DEFAULT_TARGET,
) -> Forecast:
    """Forecast from a run, a folder of runs or plain numbers, as `scaleguard forecast` does, with the same
    options.

    >>> forecast = forecast_scaling(
    ...     ranks=[2], samples_per_s=54, batch_size=32, gradient_size="102MB", bandwidth="9.3Gbit"
    ... )
    >>> round(forecast.forecasts[0].samples_per_s)
    105

    Rates, sizes and latencies are text with a unit. Raises ScaleGuardError for input that it cannot use.
    """
    _check_numbers(
        step_ms=step_ms,
        samples_per_s=samples_per_s,
        batch_size=batch_size,
        accumulation=accumulation,
        cores_per_host=cores_per_host,
    )
    if servers is not None and not 0 <= servers <= MAX_WORLD_SIZE:
        raise ScaleGuardError(f"--servers must be from 0 to {MAX_WORLD_SIZE:,}, not {servers}")
    if not 0 < (target := quantities.read_share(target_efficiency, "the target efficiency")) < 1:
        raise ScaleGuardError(f"the target efficiency must lie between 0 and 100%, not {target_efficiency}")
    gradient_bytes = None if gradient_size is None else quantities.read_size(gradient_size)
    sizes = None if ranks is None else quantities.read_sizes(ranks)

    job = None
    if run is None:
        work = _from_numbers(step_ms, samples_per_s, gradient_bytes, batch_size)
        links = Links(networks.GPU_WITHIN)
    elif step_ms is not None or samples_per_s is not None:
        raise ScaleGuardError("the step time comes from the run: give a run, or --step-ms or --samples-per-s")
    else:
        job = run if isinstance(run, JobRuns) else JobRuns(run) if isinstance(run, Run) else read_job(run)
        work = run_workload(job.main, gradient_bytes)
        links = networks.links_of_run(job.main, work)
        work = learned(work, links, job)
    run = job.main if job else None
    if cores_per_host is not None:
        if not work.cores:
            raise ScaleGuardError("--cores-per-host needs a run that recorded its use of the cores")
        work = replace(work, cores=replace(work.cores, cores=cores_per_host))
    if spread is not None:
        deviation_ms = quantities.read_share(spread, "the spread") * work.own_ms
        work = replace(work, spread=normal_spread(deviation_ms), chance_scale=work.accumulation**-0.5)
    if run is not None:
        work = _resized(work, gradient_bytes, batch_size)
    if accumulation is not None:
        work = work.with_accumulation(accumulation)

    if probe is not None:
        links = networks.with_probe(links, probe, keep_hosts=run is not None and run.world_size > 1)
    if ranks_per_host is not None:
        links = replace(links, capacities=quantities.read_hosts(ranks_per_host, "--ranks-per-host"))
    sizes = sizes or _usual_sizes(run, links)
    links = _with_typed(links, bandwidth, line_rate, local_bandwidth)
    links = _complete(links, run, sizes, hosts_given=ranks_per_host is not None)
    if latency is not None:
        links = _with_latency(links, quantities.read_ms(latency))

    layouts = [place(size, links) for size in sizes]
    hosts, widest = max(map(len, layouts)), max(map(max, layouts))
    assumptions = [
        *(job.notices if job else ()),
        *_work_assumptions(work, job, spread is not None),
        *_core_assumptions(work, widest),
        *networks.describe(links, hosts, widest),
        *[_server_assumption(servers)] * (hosts > 1),
    ]
    return make_forecast(work, links, sizes, servers=servers, target=target, assumptions=assumptions)


def forecast_run(run: Run | JobRuns, ranks: Iterable[int], with_remedies: bool = True) -> Forecast | None:
    """The forecast on the links that `run` measured, or None where it measured none."""
    if not _can_forecast(run if isinstance(run, Run) else run.main):
        return None
    try:
        # Remedies are sought only for sizes that miss the target, and that takes half of the time.
        return forecast_scaling(
            run,
            [size for size in ranks if size <= MAX_WORLD_SIZE],
            target_efficiency=DEFAULT_TARGET if with_remedies else 0.01,
        )
    except ScaleGuardError:
        return None


def summary_line(run: Run) -> str | None:
    """One line for the end of a run, about twice its size."""
    if not _can_forecast(run) or not run.step_ms or not run.gradient_bytes or run.mesh.splits_the_model:
        return None
    if run.meta.duplicates.groups:
        return "Forecast: until the data is sharded, more ranks only repeat the same samples."
    work, ranks = run_workload(run), 2 * run.world_size
    links = networks.links_of_run(run, work)
    hosts = place((ranks,), links) if links.between else (ranks,)
    step = predict(work, links.network(), hosts)
    is_crowded = step.crowding_ms >= work.scatter * step.ms
    why = f", as they would share {work.cores.text}" if work.cores and is_crowded else ""
    return (
        f"Forecast: {ranks:,} ranks on {wording.count(len(hosts), 'host')} would give "
        f"{2 * run.step_ms / step.ms:.2f} times this run's throughput{why}. `scaleguard forecast` has more."
    )


def _can_forecast(run: Run) -> bool:
    return run.warmed_up and networks.measured_network(run)


def _check_numbers(**numbers: float | None) -> None:
    for name, value in numbers.items():
        if value is not None and not (1 if name == "accumulation" else SMALLEST) <= value <= LARGEST:
            raise ScaleGuardError(
                f"--{name.replace('_', '-')} must be a positive number of usual size, not {value}"
            )


def _from_numbers(
    step_ms: float | None, samples_per_s: float | None, gradient_bytes: float | None, batch_size: float | None
) -> Workload:
    if step_ms is not None and samples_per_s is not None:
        raise ScaleGuardError("give one of --step-ms and --samples-per-s, not both")
    if samples_per_s is not None:
        if batch_size is None:
            raise ScaleGuardError("--samples-per-s needs --batch-size, which turns it into a step time")
        step_ms = 1000 * batch_size / samples_per_s
    if step_ms is None:
        raise ScaleGuardError(
            "give a run, or one rank's pace: --step-ms, or --samples-per-s with --batch-size"
        )
    if gradient_bytes is None:
        raise ScaleGuardError("without a run, give --gradient-size: 4 bytes for each parameter, as in 102MB")
    return plain_workload(step_ms, gradient_bytes, batch_size)


def _resized(work: Workload, gradient_bytes: float | None, batch_size: float | None) -> Workload:
    if gradient_bytes is not None:
        work = work.with_gradients(gradient_bytes)
    if batch_size is None:
        return work
    return (
        work.with_batch(batch_size / work.batch_size)
        if work.batch_size
        else replace(work, batch_size=batch_size)
    )


def _usual_sizes(run: Run | None, links: Links) -> list[tuple[int, ...]]:
    if len(set(links.capacities)) > 1:
        return [(ranks,) for ranks in accumulate(links.capacities)]
    doubled = ((run.world_size if run else 1) * 2**times for times in range(DOUBLINGS + 1))
    return [(ranks,) for ranks in doubled if ranks <= MAX_WORLD_SIZE]


def _with_typed(links: Links, bandwidth: str | None, line_rate: bool, local_bandwidth: str | None) -> Links:
    if local_bandwidth is not None:
        within = replace(
            links.within, bits_per_s=quantities.read_rate(local_bandwidth, "the local bandwidth")
        )
        links = replace(links, within=within, within_source="as given")
    if bandwidth is None:
        if line_rate:
            raise ScaleGuardError("--line-rate says what --bandwidth means, so it needs --bandwidth")
        return links
    bits_per_s = quantities.read_rate(bandwidth) * (networks.PAYLOAD_SHARE if line_rate else 1)
    latency_ms = links.between.latency_ms if links.between else networks.USUAL_LATENCY_MS
    source = "the given line rate, less framing" if line_rate else "as given; for a rating, add --line-rate"
    if links.within_source == "assumed" and links.within.bits_per_s < bits_per_s:
        links = replace(links, within=replace(links.within, bits_per_s=bits_per_s))
    return replace(links, between=Wire(bits_per_s, latency_ms), source=source, notes=())


def _with_latency(links: Links, latency_ms: float) -> Links:
    if links.between is None:
        return replace(links, within=replace(links.within, latency_ms=latency_ms))
    return replace(links, between=replace(links.between, latency_ms=latency_ms))


def _complete(links: Links, run: Run | None, sizes: Sequence[tuple[int, ...]], hosts_given: bool) -> Links:
    """Settle what happens where no link between hosts is known."""
    if links.between is not None:
        return links
    one_host = replace(links, capacities=(MAX_WORLD_SIZE,))
    named_hosts = hosts_given or any(len(size) > 1 for size in sizes)
    if all(len(place(size, links)) == 1 for size in sizes) or (
        links.within_source != "assumed" and not named_hosts
    ):
        return one_host
    if run is not None and (rated := networks.with_rating(links, run)).between:
        return rated
    raise ScaleGuardError(
        f"{'the run measured no link between hosts' if run else 'the link between hosts is not known'}: give "
        "--bandwidth (as in 1Gbit or 1.2GB/s), or --probe with the output of `scaleguard probe`"
    )


def _work_assumptions(work: Workload, job: JobRuns | None, spread_given: bool) -> Iterator[str]:
    run = job.main if job else None
    sizes = sorted({one.world_size for one in (job.main, *job.others)}) if job else []
    if job and job.others:
        yield (
            f"The forecast learns from {len(job.others) + 1:,} runs of the job, on "
            f"{wording.listed(map(str, sizes))} {'rank' if sizes == [1] else 'ranks'}, and gives the median "
            "step of each of those sizes."
        )
    batch = f"a batch of {max(work.batch_size, 1):,.0f}" if work.batch_size else "its batch"
    yield (
        f"Every rank keeps {batch} of its own samples and needs {wording.milliseconds(work.own_ms)} for it, "
        "with a device and a data supply of its own (weak scaling)."
    )
    often = "every step" if round(work.accumulation) == 1 else f"every {work.accumulation:,.0f} steps"
    backward = wording.milliseconds(work.backward_ms) if run else "two thirds of the step"
    timing = "at the measured times" if work.ready_measured else "in proportion to their bytes"
    yield (
        f"{wording.size(work.gradient_bytes)} of gradients are reduced {often}, in "
        f"{wording.count(len(work.buckets), 'bucket')}. "
        f"Backward takes {backward} and completes them {timing}."
    )
    if work.passes > 1:
        yield f"A step has {work.passes:.2g} backward passes, and each reduces its share of those bytes."
    if spread_given:
        yield "Step times vary by the given spread, normally and independently on each rank."
    elif run is None or len(run.rounds) < MIN_ROUNDS:
        yield "Every step takes the same time (--spread)."
    else:
        yield "Step times vary as in the run, and independently on the added ranks."
    if run is None:
        return
    if run.world_size > len(run.hosts) and 1 not in sizes:
        yield (
            "One rank alone is taken to compute as those of the run did while they had a core. Ranks that "
            "share a host also share its memory, so speed-ups over one may be too high: `scaleguard scale` "
            "measures them."
        )
    computing_ms = (run.step_ms or 0) * (1 - run.share(COMM))
    if (steady_ms := work.slow_ranks_ms(run.world_size)) >= SLOW_RANKS_SHARE * computing_ms:
        yield (
            f"Some ranks of the run are always slower. The wait for them, {wording.milliseconds(steady_ms)} "
            "a step, keeps its share whatever the batch, the accumulation or the link: fix them first."
        )
    if not run.warmed_up:
        yield "The run ended within its warm-up, so its step time is probably too long."
    if run.communication_gap:
        yield f"The step time may already include communication: {run.communication_gap}."
    if run.distinct_share < 1:
        yield "The run repeats samples. Until its data is sharded, more ranks gain nothing."
    if run.facts().model.parallelism.startswith("fsdp"):
        yield "FSDP's gathers and scatters count as one all-reduce of the same traffic."


def _core_assumptions(work: Workload, widest: int) -> Iterator[str]:
    if widest == 1:
        return
    if not (use := work.cores):
        yield "Every rank has cores of its own."
    elif cpu_ms := use.threads_ms + use.workers_ms:
        yield (
            f"The ranks of a host share {use.text} "
            f"(--cores-per-host), and each needs {wording.milliseconds(cpu_ms)} of one for a step."
        )


def _server_assumption(servers: int | None) -> str:
    if servers == 0:
        return (
            "Parameter servers and BytePS run on the workers' hosts, and overlap with backward as DDP does."
        )
    many = (
        "one further host for each worker host" if servers is None else wording.count(servers, "further host")
    )
    return f"Parameter servers and BytePS have {many} (--servers), and overlap with backward as DDP does."
