"""The number of graphs that torch.compile has made."""

import sys

from . import Sampler


class Compiler(Sampler):
    interval_s = 0.0

    def read(self) -> dict[str, float]:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return {"compilations": counters.get("stats", {}).get("unique_graphs", 0)}
