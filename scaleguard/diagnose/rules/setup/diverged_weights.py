"""Reports trained parameters whose values differ between ranks that should hold the same."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ....records.steps import Flag, Purpose
from ....records.weights import Diverged
from ...patience import has_lasted
from ...rule import Cause, Rule, for_trainer, who

UNREDUCED = "so each rank learns from its own gradients"


class DivergedWeights(Rule):
    name = "diverged-weights"
    immediate = True
    detects = (
        "Trained parameters have different values on ranks that reduce their gradients together. It compares "
        "checksums, so it needs no known cause. It names the parameters and the step, and the reason where "
        "one can be read. It leaves alone frozen layers, shards, experts, what DDP was told to ignore, and "
        "weights that the job averages, as under local SGD."
    )
    matters = "The ranks drift apart without any error, and the checkpoint holds only what rank 0 has learnt."
    fix = (
        "Wrap everything that will ever train, and call each wrapper itself. Start the ranks from the same "
        "weights, and have them all make the same updates."
    )
    false_alarms = (
        "Parameters that are meant to differ by rank and that nothing marks, such as a latent code for each "
        "of a rank's samples. Local SGD of your own, from 24 updates or 15 s until its first averaging."
    )
    unseen_on_hardware = "The copy of the values from a GPU."

    def check(self, run: Run) -> Iterator[Cause]:
        # A job that never reduces any gradient has a finding of its own.
        if run.communication_gap or not run.ever(Flag.REDUCED).any():
            return
        for found in run.meta.replicas.diverged:
            if has_lasted(run, found.differs_at) and not _is_meant(run, found):
                yield _cause(run, found)


def _is_meant(run: Run, found: Diverged) -> bool:
    """Whether the parameters are meant to differ between ranks, as parts of a split model or experts.

    Such parts lie outside DDP's wrapper, and experts may also be added inside it.
    """
    purposes = {source.purpose for source in (run.warmup.sources | run.totals.sources).values()}
    is_a_part = found.place in ("outside", "no-wrapper") and not purposes.isdisjoint(Purpose.OF_A_SPLIT_MODEL)
    return is_a_part or (Purpose.EXPERTS in purposes and found.place in ("added", "unfrozen"))


def _cause(run: Run, found: Diverged) -> Cause:
    cause, why, fix = _reason(run, found)
    when = (
        f"They were still equal after step {found.equal_at:,}."
        if 0 < (found.equal_at or 0) < found.differs_at
        else ""
    )
    if found.equal_at is None:
        when = f"They differed when they were first read, after {wording.count(found.differs_at, 'step')}."
    odd = (
        f"{who(run, found.ranks)} {wording.agree(found.ranks, 'differs')} from the rest."
        if found.ranks
        else ""
    )
    opening = f"The values of {wording.first_of(found.names, found.count)} differ between the ranks."
    return Cause(
        at_least="critical",
        ranks=found.ranks,
        since_step=(found.equal_at or 0) + 1,
        message=" ".join(filter(None, [opening, odd, when, why])),
        evidence={"parameters": found.names, "count": found.count, "bytes": found.bytes, "cause": cause},
        fix=fix,
    )


def _reason(run: Run, found: Diverged) -> tuple[str, str, str]:
    """The cause's name, a sentence about it, and the fix."""
    place, updates = found.place, run.ever(Flag.UPDATED)
    if place == "uncalled":
        why = f"Their DistributedDataParallel wrapper is never called, {UNREDUCED}."
        return place, why, "Call the wrapper itself, and not its .module or a method of that."
    if place in ("unfrozen", "added"):
        lacked = "exist" if place == "added" else "require gradients"
        return place, f"They did not {lacked} when DDP wrapped the model, {UNREDUCED}.", _wrap_again(run)
    if place == "outside":
        return place, f"They lie outside the module that DDP wrapped, {UNREDUCED}.", _take_in(run)
    if found.rates_differ:
        fix = "Step the scheduler on every rank, and give it only metrics that are reduced over the ranks."
        return "learning-rates", "The ranks' learning rates differ.", fix
    if updates.min() < updates.max() and run.ever(Flag.BACKWARD).min() == run.ever(Flag.BACKWARD).max():
        why = (
            f"The ranks' optimizers have stepped between {updates.min():,.0f} and {updates.max():,.0f} times."
        )
        return "updates", why, "Skip an update on all ranks or on none."
    if place == "reduced" and not found.is_still_reduced:
        fix = "Call the wrapper itself, not its .module, and leave no_sync() before the optimizer steps."
        return "not-reduced", "DDP has reduced no gradients since then.", fix
    if found.equal_at is None:
        fix = (
            "Load or initialise the weights alike on every rank, or broadcast them from rank 0 afterwards. "
            "Then check that the gradient of each is reduced."
        )
        return "start", "Either they began differently, or the first updates differed.", fix
    fix = (
        "Look for what changes these weights, their gradients or the optimizer's state on each rank by "
        "itself: a gradient that is never reduced, or noise, clipping or pruning after the reduction."
    )
    return "unknown", "", fix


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
