"""A made-up result of the probe."""

import itertools

from scaleguard.records.links import Link, ProbedHost, ProbeResult
from scaleguard.records.report import Finding


def probe_of(hosts, slow, prefix="node"):
    return ProbeResult(
        world_size=hosts,
        backend="gloo",
        hosts=[ProbedHost(name=f"{prefix}{host}", ranks=[host]) for host in range(hosts)],
        links=[
            Link(ranks=pair, bits_per_s=94e6 if slow in pair else 9.3e9, latency_us=50)
            for pair in itertools.combinations(range(hosts), 2)
        ],
        findings=[
            Finding(rule="slow-link", severity="critical", ranks=[slow], message="Slow.", fix="Mend it.")
        ],
    )
