"""Reports an optimizer that steps without changing the model."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ....records.report import Severity
from ....records.steps import Flag
from ....records.weights import Stale, StaleCause
from ...patience import has_lasted
from ...rule import Cause, Rule, culprits, for_trainer, where

MAKE_LAST = (
    "Make the optimizer last: after the model has been sharded, wrapped, moved, loaded or given new layers."
)
# By cause, these are the reason and the fix.
CAUSES: dict[StaleCause, tuple[str, str]] = {
    "not-held": (
        "The optimizer holds none of the model's parameters, only tensors that it no longer uses.",
        "",
    ),
    "partly-held": ("No optimizer holds them, and one holds tensors that the model no longer uses.", ""),
    "copies": (
        "The optimizer updates copies of the weights, and those never reach the model.",
        "Copy the updated values back into the model after each step.",
    ),
    "no-gradients": (
        "None of the optimizer's parameters has a gradient when it steps.",
        "Call backward() on a loss that depends on them, and zero_grad() before that or after step().",
    ),
    "zero-rate": (
        "The learning rate is 0.",
        "Check the scheduler: its number of steps, and whether it steps once an update or once an epoch.",
    ),
    "set-to-zero": (
        "The learning rate is set to 0.",
        "Unless this run only measures speed, set a learning rate.",
    ),
    "no-change": (
        "Either the gradients are zero, or the updates are too small for the weights' precision.",
        "Check that nothing zeroes the gradients between backward() and step(). Otherwise raise the learning "
        "rate, or keep the weights in float32.",
    ),
}


class StaleWeights(Rule):
    name = "stale-weights"
    immediate = True
    in_verdict = "its weights do not change"
    detects = (
        "An optimizer steps, and no trainable weight changes: it holds tensors that the model has dropped, "
        "it gets no gradients, its learning rate is 0, or its updates are rounded away. A part of the model "
        "counts where the optimizer holds dropped tensors in its place, or where its own optimizer has "
        "never had a gradient. It leaves alone frozen layers, a warm-up, the end of a schedule, and the "
        "steps that a loss scaler skips."
    )
    matters = "The job runs at full speed and learns nothing."
    fix = f"{MAKE_LAST} Then check the order of zero_grad, backward and step, and the learning rate."
    false_alarms = (
        "A second optimizer whose loss comes into play late. A learning rate that is simply set to 0, as in "
        "a benchmark, is only information, and so are weights that may have converged."
    )
    unseen_on_hardware = "The copy of the values from a GPU."

    def check(self, run: Run) -> Iterator[Cause]:
        counters = run.meta.counters
        found = {rank: one.stale for rank, one in counters.items() if one.stale and _is_sure(run, one.stale)}
        if not found:
            return
        stale = found[min(found)]
        # A rank without a report may have unreadable weights or a late packet. So ranks are named only if
        # some rank's weights are known to change.
        ranks = culprits(run, found) if any(one.weights_move for one in counters.values()) else []
        subject = "no weight of the model has"
        if stale.names:
            subject = (
                f"{wording.first_of(stale.names, stale.count)} {'have' if stale.count > 1 else 'has'} not"
            )
        since = f"since step {stale.since_step:,}" if stale.since_step > 1 else "since training began"
        why, fix = CAUSES[stale.cause]
        nothing = (
            ""
            if stale.names
            else f", so nothing is learnt{' on any rank' * (run.world_size > 1 and not ranks)}"
        )
        in_hook = "Take the parameters from self.trainer.model.parameters() in configure_optimizers. "
        yield Cause(
            at_least=_severity(stale),
            ranks=ranks,
            since_step=stale.since_step,
            message=f"The optimizer steps, but {subject} changed {since}{where(run, ranks) if ranks else ''}"
            f"{nothing}. {why}",
            evidence={"cause": stale.cause, "updates": stale.updates, "parameters": stale.names},
            fix=fix or for_trainer(run, "", lightning=in_hook) + MAKE_LAST,
        )


def _severity(stale: Stale) -> Severity:
    """The severity of stale weights.

    It is low if they stop for no known reason, as they may have converged.
    """
    is_from_the_start = stale.since_step == 1
    if stale.cause == ("set-to-zero" if is_from_the_start else "no-change"):
        return "info"
    return "critical" if is_from_the_start and not stale.names else "warning"


def _is_sure(run: Run, stale: Stale) -> bool:
    """Whether the weights have been stale for long enough to report.

    Some causes need longer: a warm-up may have a learning rate of 0 for a whole epoch, and a second loss may
    be used rarely.
    """
    is_one_optimizer = stale.cause == "no-gradients" and bool(stale.names)
    if is_one_optimizer and stale.since_step > 1:
        return False
    if (
        (is_one_optimizer or stale.cause == "zero-rate")
        and stale.since_step == 1
        and run.meta.state == "running"
    ):
        return bool(run.ever(Flag.EPOCH_START).max() > 2)
    return has_lasted(run, stale.since_step)
