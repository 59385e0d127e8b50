"""A debugging aid was left on."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...records import wording
from ..rule import Cause, Rule, culprits, where

ANOMALY, BLOCKING, DETAIL = "anomaly detection", "CUDA_LAUNCH_BLOCKING", "TORCH_DISTRIBUTED_DEBUG=DETAIL"
EFFECTS = {
    ANOMALY: ("records a stack for every operation and checks every gradient", "turn detect_anomaly off"),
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
        modes: dict[str, list[int]] = {}
        harmful = False
        for rank, facts in sorted(run.meta.ranks.items()):
            blocking = facts.environment.get(BLOCKING, "0").strip().lower() not in ("", "0", "false")
            for mode, on, bites in (
                (ANOMALY, run.counters(rank).anomaly_detection, True),
                (BLOCKING, blocking, facts.device.kind == "cuda"),
                (DETAIL, facts.debug_level == "DETAIL", facts.backend is not None),
            ):
                if on:
                    modes.setdefault(mode, []).append(rank)
                    harmful |= bites
        if not modes:
            return
        said = [
            f"{wording.sentence(m)} is on{where(run, ranks)}: it {EFFECTS[m][0]}."
            for m, ranks in modes.items()
        ]
        yield Cause(
            ranks=culprits(run, {rank for ranks in modes.values() for rank in ranks}),
            at_least="warning" if harmful else "info",
            message=" ".join(said) + ("" if harmful else " This run has nothing for it to slow."),
            evidence={"modes": list(modes)},
            fix=wording.sentence(wording.listed(EFFECTS[mode][1] for mode in modes)) + ".",
        )
