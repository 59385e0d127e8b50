"""A link is slow beside its peers or its rating. The probe raises this one; `probe.findings` finds it."""

from collections.abc import Iterator

from ...analyse.run import Run
from ..rule import Cause, Rule


class SlowLink(Rule):
    name = "slow-link"
    detects = (
        "`scaleguard probe` finds a host or a pair whose link is slow beside its peers, or delivers under "
        "half of its physical interface's rated speed. A host is named, as its ranks, where all its links "
        "are slow. A suspect link is measured a second time. Ratings of virtual interfaces are ignored."
    )
    matters = (
        "An all-reduce goes at the pace of its slowest link, and every rank looks equally busy meanwhile."
    )
    fix = (
        "Check the cable, the switch port and the negotiated speed (`ethtool`), any traffic shaping, and "
        "that the route takes the fast interface; or run without that host."
    )
    false_alarms = (
        "Other traffic on the link during the probe. Hosts that are meant to be further away, as in "
        "another rack. Above some 20 Gbit/s, gloo is limited by the CPU and does not reach the rating."
    )
    unseen_on_hardware = (
        "NCCL, the comparison with a physical interface's rating, and links with a high latency."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        # A training run sees only the slowest link of its ring, and cannot tell which one that is.
        return iter(())
