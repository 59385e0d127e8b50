"""Autograd's search for the operation that makes a NaN."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.settings import (
    anomaly_detection_off,
)
from ...records.phases import BACKWARD, FORWARD
from ...records.tuning import Value
from ..change import ANOMALY, Change, Proposal, Seen


class AnomalyDetection(Change):
    name, leaves_alone, place = "anomaly_detection", True, ANOMALY

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if seen.finding("debug-mode") and any(
            one.anomaly_detection for one in seen.run.meta.counters.values()
        ):
            yield Proposal({self.name: False}, seen.run.share(FORWARD, BACKWARD), "anomaly detection is on")

    def apply(self, value: Value) -> None:
        import torch

        from ...measure.core.wrapping import Function, wrap

        def leave_off(original: Function, /, enabled: bool, check_nan: bool = True) -> None:
            if enabled:
                applied.took_effect(self.name)
            original(False, check_nan)

        wrap(torch, "set_anomaly_enabled", leave_off)

    def line(self, run: Run, value: Value) -> str:
        return anomaly_detection_off(run)
