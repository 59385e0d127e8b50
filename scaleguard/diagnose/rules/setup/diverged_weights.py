"""Some parameters are updated from each rank's own gradients."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ....records.facts import Unreduced
from ....records.steps import Purpose
from ...rule import Cause, Rule, for_trainer

# Gradients that are reduced by hand may be sent in half as many bits.
COMPRESSED = 0.5


class DivergedWeights(Rule):
    name = "diverged-weights"
    immediate = True
    detects = (
        "An optimizer updates parameters that are in none of DDP's buckets: layers that were unfrozen, added "
        "or replaced after the wrap, or that lie outside the wrapped module. It names them. It leaves alone "
        "frozen layers, DTensors, what DDP was told to ignore, and jobs whose own collectives could carry "
        "those gradients or the activations of a sharded layer."
    )
    matters = "The ranks drift apart without any error, and the checkpoint holds only what rank 0 has learnt."
    fix = (
        "Wrap the model while everything that will ever train requires gradients, or wrap it again after "
        "each change."
    )
    false_alarms = (
        "Parameters that are meant to differ by rank and that nothing marks, such as a latent code for each "
        "of a rank's samples."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        counted = run.meta.counters.values()
        unfrozen = max((c.unfrozen for c in counted if c.unfrozen), key=_count, default=None)
        unwrapped = max((c.unwrapped for c in counted if c.unwrapped), key=_count, default=None)
        group = run.facts().model.data_group
        if not (unfrozen or unwrapped) or run.communication_gap or not group or group[1] == 1:
            return
        sent, exchanges = _own_traffic(run)
        for found, why, fix in (
            (
                unfrozen,
                "did not require gradients, or did not exist, when DDP wrapped the model",
                _wrap_again,
            ),
            (unwrapped, "lay outside the module that DDP wrapped", _take_in),
        ):
            # The collectives of the step in which they were found must have been counted.
            if found and run.steps >= found.since_step and sent < COMPRESSED * found.bytes and not exchanges:
                yield _cause(found, why, fix(run))


def _count(found: Unreduced) -> int:
    return found.count


def _own_traffic(run: Run) -> tuple[float, bool]:
    """The most that the user's own collectives move in a step, and whether any routes activations."""
    sent, exchanges = 0.0, False
    for label, source in (run.warmup.sources | run.totals.sources).items():
        operation, in_function, _ = run.name(label).partition(" in ")
        if in_function and source.purpose != Purpose.TRAINER:
            sent += source.peak_bytes
            exchanges |= operation in ("all_to_all", "send", "recv")
    return sent, exchanges


def _cause(found: Unreduced, why: str, fix: str) -> Cause:
    names = list(found.names)
    if found.count > len(names):
        names[-1] = f"{found.count - len(names) + 1:,} more"
    return Cause(
        at_least="critical",
        since_step=max(found.since_step, 1),
        message=f"{wording.listed(names)} {wording.agree(names, 'is', 'are')} updated but never reduced, so "
        f"each rank learns its own values. {wording.agree(names, 'It', 'They')} {why}.",
        evidence={"parameters": found.names, "count": found.count, "bytes": found.bytes},
        fix=fix,
    )


def _wrap_again(run: Run) -> str:
    unfrozen = "Leave them unfrozen until {}, and hold them still with a learning rate of 0 instead"
    return for_trainer(
        run,
        f"Wrap the model in DistributedDataParallel again after the change. {unfrozen.format('the wrap')} if "
        "that is simpler.",
        lightning=f"{unfrozen.format('fit() has wrapped the model')}; or call fit() again after unfreezing.",
        ignite="Call idist.auto_model on the inner module again after the change. "
        f"{unfrozen.format('the wrap')} if that is simpler.",
        transformers=f"{unfrozen.format('train() has wrapped the model')}; or unfreeze, and train with a new "
        "Trainer.",
        accelerate=f"{unfrozen.format('accelerator.prepare()')}; or prepare the unwrapped model again.",
        fabric=f"{unfrozen.format('fabric.setup()')}; or set the inner module up again.",
    )


def _take_in(run: Run) -> str:
    return for_trainer(
        run,
        "Make them part of the module that DistributedDataParallel wraps, or give them a wrapper of their "
        "own.",
        lightning="Make them attributes of the LightningModule, in its __init__ or setup.",
        ignite="Make them part of the model, or pass their module through idist.auto_model too.",
        transformers="Make them part of the model that the Trainer is given.",
        accelerate="Make them part of the model, or pass their module through accelerator.prepare() too.",
        fabric="Make them part of the model, or pass their module through fabric.setup() too.",
    )
