"""Reports several ranks that use one GPU."""

from collections.abc import Iterator

from ....analyse.run import Run
from ...rule import Cause, Rule, who


class SharedDevice(Rule):
    name = "shared-device"
    immediate = True
    detects = "Several ranks keep their model on the same GPU, going by its UUID."
    matters = "They take turns on it, so they are no faster than one rank, and they split its memory."
    fix = "Select the device by local rank before building the model: `torch.cuda.set_device(local_rank)`."
    false_alarms = "Sharing on purpose, under MPS or to test distributed code on one GPU."
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Cause]:
        by_device: dict[tuple[str, ...], list[int]] = {}
        for rank, facts in sorted(run.meta.ranks.items()):
            if facts.device.kind == "cuda" and facts.device.uuid:
                # Slices of one MIG device can report the same UUID; their names in the variable differ.
                visible = facts.environment.get("CUDA_VISIBLE_DEVICES", "")
                slice_ = (visible, str(facts.device.index)) if "MIG" in visible + facts.device.name else ()
                by_device.setdefault((facts.device.uuid, *slice_, facts.host if slice_ else ""), []).append(
                    rank
                )
        if crowds := [ranks for ranks in by_device.values() if len(ranks) > 1]:
            device = run.facts(crowds[0][0]).device
            more = f" {len(crowds) - 1} more GPUs are shared too." if len(crowds) > 1 else ""
            yield Cause(
                ranks=[rank for ranks in crowds for rank in ranks],
                at_least="warning",
                message=f"{who(run, crowds[0])} share GPU {device.index} ({device.name}) and take turns on "
                f"it.{more}",
                evidence={"groups": crowds, "uuid": device.uuid},
                fix="Call torch.cuda.set_device(local_rank) before building the model, and start no more "
                "ranks per host than it has GPUs.",
            )
