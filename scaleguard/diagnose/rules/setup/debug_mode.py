"""Reports a debugging setting that was left on."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule, culprits, where
from ...settings import anomaly_detection_off

ANOMALY, BLOCKING, DETAIL = "anomaly detection", "CUDA_LAUNCH_BLOCKING", "TORCH_DISTRIBUTED_DEBUG=DETAIL"
EFFECTS = {
    ANOMALY: (
        "records a stack for every operation and checks every gradient",
        "turn anomaly detection off ({anomaly})",
    ),
    BLOCKING: ("makes the host wait for every GPU kernel", "unset CUDA_LAUNCH_BLOCKING"),
    DETAIL: ("adds a barrier and a check to every collective", "unset TORCH_DISTRIBUTED_DEBUG"),
}


class DebugMode(Rule):
    name = "debug-mode"
    immediate = True
    detects = (
        "Autograd's anomaly detection, `CUDA_LAUNCH_BLOCKING` or `TORCH_DISTRIBUTED_DEBUG=DETAIL` is on. "
        "Where the setting has nothing to slow (no GPU, or no process group), it is information."
    )
    matters = "Each can make a job several times slower, and they are easily left in a script or an image."
    fix = "Turn it off once the debugging is done."
    false_alarms = "You are debugging."

    def check(self, run: Run) -> Iterator[Cause]:
        ranks = run.meta.ranks
        found = {
            ANOMALY: [
                rank for rank, one in run.meta.counters.items() if one.anomaly_detection and rank in ranks
            ],
            BLOCKING: [
                rank
                for rank, facts in ranks.items()
                if facts.environment.get(BLOCKING, "0").strip().lower() not in ("", "0", "false")
            ],
            DETAIL: [rank for rank, facts in ranks.items() if facts.debug_level == "DETAIL"],
        }
        modes = {mode: sorted(on) for mode, on in found.items() if on}
        if not modes:
            return
        harmful = (
            ANOMALY in modes
            or any(ranks[rank].device.kind == "cuda" for rank in found[BLOCKING])
            or any(ranks[rank].backend is not None for rank in found[DETAIL])
        )
        said = [
            f"{wording.sentence(m)} is on{where(run, on)}: it {EFFECTS[m][0]}." for m, on in modes.items()
        ]
        anomaly = anomaly_detection_off(run)
        yield Cause(
            ranks=culprits(run, {rank for on in modes.values() for rank in on}),
            at_least="warning" if harmful else "info",
            message=" ".join(said) + ("" if harmful else " This run has nothing for it to slow."),
            evidence={"modes": list(modes)},
            fix=wording.sentence(wording.listed(EFFECTS[mode][1].format(anomaly=anomaly) for mode in modes))
            + ".",
        )
