"""Reports DataParallel over several GPUs in one process."""

from collections.abc import Iterator

from ....analyse.run import Run
from ...rule import Cause, Rule
from ...settings import launch


class DataParallel(Rule):
    name = "data-parallel"
    immediate = True
    detects = (
        "`nn.DataParallel` over several GPUs in one process. Ignite's `auto_model` applies it unasked "
        "whenever there is one process and several GPUs are visible."
    )
    matters = (
        "It copies the model to every GPU on every step from one Python process, and can be slower than one "
        "GPU."
    )
    fix = "For one GPU, set `CUDA_VISIBLE_DEVICES=0`. For all of them, use DistributedDataParallel."
    false_alarms = "With a small model and very long steps, the copies may not matter."
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Cause]:
        for facts in run.meta.ranks.values():
            for use in facts.model.data_parallel:
                if use.devices > 1:
                    unasked = " Ignite's auto_model does this unasked." if facts.trainer == "ignite" else ""
                    yield Cause(
                        at_least="warning",
                        message=f"DataParallel spreads {f'`{use.path}`' if use.path else 'the model'} over "
                        f"{use.devices} GPUs from one process, and copies it to each on every step.{unasked}",
                        evidence={"module": use.path, "devices": use.devices},
                        fix="For one GPU, set CUDA_VISIBLE_DEVICES=0. For all of them, use "
                        f"DistributedDataParallel (DDP) with one process each: {launch(run, use.devices)}.",
                    )
                    return
