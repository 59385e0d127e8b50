"""Reports a job in which every rank waits for its next batch."""

from collections.abc import Iterator

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import DATA
from ...chance import blocked_ms
from ...code import Functions, functions_in
from ...loaders import DISCARDED, why_slow
from ...model.claims import BESIDE_THE_WORST, Claim, Label, Loss, main_ranks
from ...model.dating import stall_ceiling
from ...rule import Rule, Stage

# A rank computes for up to this long to take a batch over from a worker, so no fix wins that time.
HAND_OVER_MS = 1.0


class InputBound(Rule):
    name = "input-bound"
    stage = Stage.PHASE
    detects = (
        "All ranks wait for data. It tells a loader without workers from one whose workers are all computing "
        "(too few), one whose workers are mostly blocked (slow storage), and one whose batches are ready but "
        "slow to hand over. It also sees where every rank prepares each sample and keeps only its share."
    )
    matters = "The device idles while a batch is prepared, and more ranks on the same storage make it worse."
    fix = (
        "Use loader workers, or more of them; cache the data on a local disk; make each sample cheaper; "
        "collate a batch into few tensors."
    )
    false_alarms = "A data source that is slow by nature, such as a live stream or a simulator."
    unseen_on_hardware = "Telling a slow hand-over from slow storage where the loader pins memory."

    def check(self, run: Run) -> Iterator[Claim]:
        rounds, data = run.rounds, run.rounds.phases[..., DATA]
        # Of a few long stalls, only what all ranks share counts.
        is_stall = stall_ceiling(rounds, data.max(axis=1)) < data.max(axis=1)
        data = np.where(is_stall[:, None], data.min(axis=1, keepdims=True), data)
        ms, blocked = np.zeros_like(data), blocked_ms(run)
        for part in rounds.parts:
            means, common_ms = rounds.per_step(data, part), rounds.per_step(data.min(axis=1), part)
            # Waiting that only some ranks do, or that they do in turns without workers, is uneven load.
            in_common = common_ms >= BESIDE_THE_WORST * means.mean() or run.facts().loader.workers
            if in_common and len(main_ranks(means)) == run.world_size:
                stays_ms = 0 if blocked is None else np.clip(means - blocked, 0, HAND_OVER_MS)
                ms[part] = data[part] * (1 - stays_ms / np.maximum(means, 1e-9))
                if len(data[part]) == len(data):
                    break
        yield Claim({DATA: ms}, _label)


def _label(loss: Loss) -> Label:
    run, everyone, data_ms = (
        loss.run,
        range(loss.run.world_size),
        float(loss.run.rounds.means[:, DATA].mean()),
    )
    cause, detail, fix = why_slow(run, loss.price.cost)
    # The fix for discarded samples is to prepare fewer, so the functions that prepare them are not named.
    functions = Functions() if cause == DISCARDED else functions_in(loss, everyone, DATA)
    return Label(
        phase="data",
        message=f"{'All ranks wait' if run.world_size > 1 else 'The job waits'} "
        f"{wording.milliseconds(data_ms)} a step for data.{detail}",
        details=[functions.sentence],
        code=functions.code,
        evidence={"data_ms": data_ms, "workers": run.facts().loader.workers, "cause": cause},
        fix=functions.fix(fix),
    )
