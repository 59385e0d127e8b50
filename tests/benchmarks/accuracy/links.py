"""A slow link on shaped hosts, and what only looks like one."""

from dataclasses import replace

from tests.benchmarks.accuracy.cases import Case
from tests.support.jobs import Delay

FAST = 800e6


def slow_links(draw):
    for position, rate in enumerate(draw.sample((94e6, 94e6, 200e6, 300e6), 4)):
        job = draw.job((4,), gradient_bytes=round(rate / 90), steps=20, rates=FAST)
        slow = replace(job, rates=dict.fromkeys(range(4), FAST) | {position: rate})
        name = f"{rate / 1e6:.0f} Mbit/s on host {position} of 4"
        yield Case(name, slow, "slow-link", (position,), "comm", job)
    job = draw.job((3,), gradient_bytes=1_200_000, steps=20, rates=FAST)
    [position] = draw.rank(job)
    slow = replace(job, rates=dict.fromkeys(range(3), FAST) | {position: 94e6})
    yield Case("94 Mbit/s on one host of 3", slow, "slow-link", (position,), "comm", job)
    job = draw.job((4,), gradient_bytes=1_500_000, steps=20, rates=200e6)
    yield Case("four equally slow links", job, "communication-bound", (), "comm")
    job = draw.job((4,), gradient_bytes=600_000, rates=FAST)
    late = draw.rank(job)
    job = replace(job, delays=(Delay("backward", 70, late),))
    yield Case("a late peer on sound links", job, "straggler", late, "backward")
