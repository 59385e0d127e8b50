"""Reports a loader that is meant to shuffle but gives every epoch the same order."""

from collections.abc import Iterator

from ....analyse.run import Run
from ...rule import Cause, Rule, for_trainer


class RepeatedOrder(Rule):
    name = "repeated-order"
    immediate = True
    detects = (
        "A shuffling sampler or stream begins one pass after another with the same batches: `set_epoch` is "
        "never called, or the generator is seeded alike before each epoch. It compares the indices, so "
        "augmentation does not hide it. A loader that does not shuffle is left alone. Where a stream or a "
        "sampler of your own does not say whether it shuffles, this is information."
    )
    matters = "Every epoch has the same batches, and each rank the same shard, which can cost accuracy."
    fix = "Call `sampler.set_epoch(epoch)` before each epoch, and seed the generators once."
    false_alarms = "A loader that shuffles once on purpose, as in a test of overfitting."

    def check(self, run: Run) -> Iterator[Cause]:
        repeats = {rank: c.passes.same_order for rank, c in run.meta.counters.items() if c.passes}
        if not any(repeats.values()):
            return
        rank = max(repeats, key=repeats.__getitem__)
        loader = run.facts(rank).loader
        fix = "Seed the generators once, before training, or add the epoch to the seed of the shuffle."
        if loader.shard:
            by_hand = "Call sampler.set_epoch(epoch) before each pass over the loader."
            itself = (
                "{} calls set_epoch on the loader's sampler, so have that pass the epoch on to the shuffle. "
            )
            fix = for_trainer(
                run,
                by_hand,
                ignite="Call sampler.set_epoch(engine.state.epoch) in a handler of Events.EPOCH_STARTED; "
                "idist.auto_dataloader does not.",
                lightning=itself.format("Lightning") + "It does not reach a sampler that another one wraps.",
                fabric=f"{by_hand} A loader from fabric.setup_dataloaders() does so itself.",
                transformers=itself.format("The Trainer") + fix,
                accelerate=f"{by_hand} {fix}",
            )
        sampler = f" (sampler: {loader.sampler})" if loader.sampler else ""
        passes = f"last {repeats[rank]:,} passes began with the same batches in the same order{sampler}."
        is_open = any(one.passes and one.passes.may_not_shuffle for one in run.meta.counters.values())
        yield Cause(
            at_least="info" if is_open else "warning",
            message=f"The loader's {passes} That is a mistake only if it is meant to shuffle."
            if is_open
            else f"The loader shuffles, but its {passes}",
            evidence={"passes": repeats[rank], "sampler": loader.sampler},
            fix=fix,
        )
