"""Reports the time for which all stages of a pipeline stand idle while it fills and drains."""

from collections.abc import Iterator

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import WAIT
from ....records.steps import Purpose
from ...grading import limits
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage


class PipelineBubble(Rule):
    name = "pipeline-bubble"
    stage = Stage.PHASE
    in_brief = "the pipeline's stages wait while it fills and drains"
    in_verdict = "its stages wait for each other for {bubble:.0%} of each step"
    detects = (
        "Even the busiest stage of a pipeline waits for the others. The cost is what twice as many "
        "microbatches of half the size would win: half of that waiting, less the time of the further sends "
        "and receives. Where the bubble takes a tenth of the step, it is mentioned whatever that wins."
    )
    matters = "With p stages and m microbatches, each stage idles for (p - 1) / (m + p - 1) of the step."
    fix = "Use more microbatches, an interleaved or zero-bubble schedule, or fewer stages."
    false_alarms = (
        "Microbatches that are too small to halve. The price takes one of half the size to need half the "
        "time, so it is an upper bound."
    )
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Claim]:
        rounds = run.rounds
        if run.bubble is None:
            return
        # Any waiting beyond that for filling and draining has another reason.
        idle_ms = rounds.filling_ms if rounds.stages.microbatches else rounds.phases[..., WAIT].min(axis=1)
        idle_ms = np.minimum(idle_ms, rounds.phases[..., WAIT].mean(axis=1))
        sending_ms = sum(one.comm_ms for one in run.sources(Purpose.STAGES).values()) / run.totals.job_steps
        won_ms = idle_ms / 2 * max(1 - 2 * sending_ms / max(float(rounds.per_step(idle_ms)), 1e-9), 0)
        is_large = rounds.share(idle_ms) >= limits(self.name, run.meta.thresholds)[1]
        yield Claim(
            {WAIT: np.repeat(won_ms[:, None], run.world_size, axis=1)},
            _label,
            is_certain=True,
            at_least="info" if is_large else None,
        )


def _label(loss: Loss) -> Label:
    run, stages, microbatches = loss.run, len(loss.measured.stages), loss.measured.stages.microbatches
    bubble, evidence = run.bubble or 0.0, {"stages": stages, "microbatches": microbatches or None}
    message = (
        f"A mean stage of this pipeline waits for the others for {wording.percent(bubble)} of each step."
    )
    more = "twice as many microbatches"
    if microbatches:
        more = f"{2 * microbatches:,} microbatches in place of {microbatches:,}"
        passes = wording.count(microbatches, "backward pass", "backward passes")
        message += (
            f" With {stages:,} stages and {passes} an update, filling and draining take "
            f"{wording.percent((stages - 1) / (microbatches + stages - 1))}."
        )
    others = "an interleaved or zero-bubble schedule, or fewer stages"
    fix = f"Cut the batch into {more}. A larger batch with more microbatches wins more, and so does {others}."
    if loss.price.cost < limits("", run.meta.thresholds)[0]:
        fix = (
            "Smaller microbatches would win little, since each has to be sent. Use a larger batch with more "
            f"microbatches, {others}."
        )
    return Label(
        phase="wait",
        message=message,
        bound="at most",
        evidence={"bubble": bubble, **evidence},
        fix=fix,
    )
