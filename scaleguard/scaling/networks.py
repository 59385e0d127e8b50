"""The links that a forecast assumes: typed by the user, from a probe, or from the run itself."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..analyse.run import Run
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records import wording
from ..records.links import PROBE_FORMAT, ProbeResult
from ..records.meta import MAX_WORLD_SIZE
from ..storage.documents import read_document
from .quantities import MAX_BITS_PER_S, MAX_MS, MIN_BITS_PER_S
from .remedies import least_factor
from .step_model import ALL_REDUCE, Network, Wire, reduction_cost, reduction_ms
from .workload import Workload, exposed_ms

# TCP between hosts of one data centre.
USUAL_LATENCY_MS = 0.05
# Within a host: PCIe between GPUs, and loopback sockets between CPU ranks.
GPU_WITHIN, CPU_WITHIN = Wire(100e9, 0.01), Wire(10e9, 0.05)
# Of the 1,538 bytes that a full Ethernet frame takes on the wire, TCP's payload is 1,448.
PAYLOAD_SHARE = 1448 / 1538
# Gradients this small cross any link at once, so their reduction measures latency rather than the rate.
LATENCY_ONLY_BYTES, LATENCY_SHARE = 64 * 1024, 0.9


@dataclass(frozen=True)
class Links:
    """What is known of the links so far.

    A better source, such as a probe, replaces the fields that it has.
    """

    within: Wire
    within_source: str = "assumed"
    between: Wire | None = None
    source: str = ""  # of `between`
    flat: bool = False
    capacities: tuple[int, ...] = (1,)  # ranks by host
    notes: tuple[str, ...] = ()

    def network(self, servers: int | None = None) -> Network:
        """The `Network` of these links. Without `between`, it is valid only for a job on one host."""
        return Network(self.between or self.within, self.within, self.flat, servers)


def links_of_run(run: Run, work: Workload) -> Links:
    facts = run.facts()
    on_gpu = facts.device.kind == "cuda"
    links = Links(
        within=GPU_WITHIN if on_gpu else CPU_WITHIN,
        flat=not on_gpu or facts.backend == "gloo",
        capacities=tuple(map(len, run.hosts.values())) or (1,),
    )
    if not measured_network(run):
        return links
    wire = _fitted_wire(work, links, exposed_ms(run))
    if len(links.capacities) == 1:
        return replace(links, within=wire, within_source="measured by the run")
    # What the run achieved includes its local links, so they cannot be what holds a ring back.
    within = replace(wire, bits_per_s=max(links.within.bits_per_s, wire.bits_per_s))
    return replace(links, between=wire, within=within, source="measured by the run", flat=True)


def measured_network(run: Run) -> bool:
    return run.world_size > 1 and len(run.meta.ranks) == run.world_size and exposed_ms(run) > 0


def with_rating(links: Links, run: Run) -> Links:
    """Where nothing was measured, this takes the rating of the host's fastest physical interface."""
    rated = [i for i in run.facts().machine.interfaces if i.physical and (i.rated_bits_per_s or 0) >= 1]
    if not (best := max(rated, key=lambda interface: interface.rated_bits_per_s or 0, default=None)):
        return links
    wire = Wire((best.rated_bits_per_s or 0) * PAYLOAD_SHARE, USUAL_LATENCY_MS)
    note = "Links often deliver less than their rating: `scaleguard probe` measures them."
    return replace(links, between=wire, source=f"the rating of {best.name}, less framing", notes=(note,))


def with_probe(links: Links, probe: ProbeResult | str | os.PathLike[str], keep_hosts: bool) -> Links:
    name = "the probe"
    if not isinstance(probe, ProbeResult):
        name, probe = str(probe), read_probe(local_path(probe))
    if not probe.links:
        raise ScaleGuardError(
            f"{name} holds no links, as it ran in one process: start the probe on every rank"
        )
    if not keep_hosts:
        links = replace(
            links, capacities=tuple(len(host.ranks) for host in probe.hosts if host.ranks) or (1,)
        )
    notes = tuple(f"The probe found: {finding.message}" for finding in probe.findings[:1])
    links = replace(links, notes=notes)
    wires: dict[bool, Wire] = {}  # by whether they are local
    for local in {link.local for link in probe.links}:
        of_kind = [link for link in probe.links if link.local == local]
        wires[local] = Wire(min(k.bits_per_s for k in of_kind), max(k.latency_us for k in of_kind) / 1000)
    if probe.all_reduce:
        # The all-reduce is the best measure: it loads every link both ways at once, as training does.
        wires[min(wires)] = Wire(probe.all_reduce.bus_bits_per_s, probe.all_reduce.latency_us / 1000)
    if not all(
        MIN_BITS_PER_S <= w.bits_per_s <= MAX_BITS_PER_S and w.latency_ms <= MAX_MS for w in wires.values()
    ):
        raise ScaleGuardError(f"{name} is damaged: it holds a rate or a latency that no link can have")
    if True in wires:
        links = replace(links, within=wires[True], within_source="measured by the probe")
    if False in wires:
        # Bus bandwidth is defined by the ring through all ranks, whatever the backend really does.
        links = replace(links, between=wires[False], source="measured by the probe", flat=True)
    return links


def read_probe(path: Path) -> ProbeResult:
    probe = read_document(path, ProbeResult)
    if probe.format > PROBE_FORMAT:
        raise ScaleGuardError(f"{path} has format {probe.format}: upgrade ScaleGuard")
    return probe


def describe(links: Links, hosts: int, widest: int) -> list[str]:
    """The links' part of the assumptions, for a job of up to `hosts` hosts and `widest` ranks on one."""
    said = []
    if links.between and hosts > 1:
        said.append(f"Between hosts: {_wire(links.between)} ({links.source}).")
    if widest > 1:
        said.append(f"Within a host: {_wire(links.within)} ({links.within_source}).")
    if hosts > 1 and widest > 1:
        said.append(
            "All-reduce is one ring through all ranks."
            if links.flat
            else "All-reduce works within each host first, and then over a ring of the hosts."
        )
    if links.capacities == (MAX_WORLD_SIZE,):
        said.append(
            "All ranks are on one host, which has a device for each: no link between hosts was measured. "
            "Give --bandwidth or --probe to forecast more hosts."
        )
    elif widest == 1:
        said.append("One rank a host (--ranks-per-host).")
    return [*said, *links.notes]


def _wire(wire: Wire) -> str:
    return f"{wording.rate(wire.bits_per_s)} of payload and {1000 * wire.latency_ms:,.0f} us a hop"


def _fitted_wire(work: Workload, links: Links, measured_ms: float) -> Wire:
    """The link on which the step model's reduction takes as long as the run's did.

    Dividing the bytes by the exposed time would overstate its rate.
    """

    def network(wire: Wire) -> Network:
        return Network(wire, wire, flat=True)

    hops, _ = reduction_cost(network(Wire(math.inf, 1.0)), links.capacities, ALL_REDUCE)
    all_latency_ms = measured_ms / hops / len(work.buckets)
    latency_ms = min(USUAL_LATENCY_MS, all_latency_ms / 2)
    if work.gradient_bytes <= LATENCY_ONLY_BYTES:
        latency_ms = LATENCY_SHARE * all_latency_ms
    bits_per_s = least_factor(
        lambda rate: reduction_ms(work, network(Wire(rate, latency_ms)), links.capacities) <= measured_ms,
        MIN_BITS_PER_S,
        MAX_BITS_PER_S,
    )
    return Wire(bits_per_s or MAX_BITS_PER_S, latency_ms)
