"""Reports DDP searching for unused parameters on every step and finding none."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records.steps import Flag
from ...rule import Cause, Rule
from ...settings import ddp_option

MIN_REDUCTIONS = 10


class UnusedParameterSearch(Rule):
    name = "unused-parameter-search"
    detects = (
        "`find_unused_parameters` is on, and every parameter has had a gradient on every rank and step so "
        "far. Hugging Face's Trainer switches it on by default, so there it is only information."
    )
    matters = "DDP walks the autograd graph after every forward pass and adds a collective, for nothing."
    fix = "Turn `find_unused_parameters` off."
    false_alarms = (
        "A model that skips parameters only later in training, or very rarely. On a GPU the first 20 "
        "reductions are looked at, and then about one in a hundred."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        reductions = int(run.ever(Flag.REDUCED).min())
        if not run.facts().model.find_unused_parameters or reductions < MIN_REDUCTIONS:
            return
        if all(run.counters(rank).unused_parameters is False for rank in range(run.world_size)):
            yield Cause(
                at_least="info" if run.facts().trainer == "transformers" else "warning",
                message="find_unused_parameters is on, but no parameter was seen to go unused in "
                f"{reductions} reductions. The search walks the graph and adds a collective on every step.",
                evidence={"reductions": reductions},
                fix=f"Use {ddp_option(run, 'find_unused_parameters')}, unless the model skips parameters "
                "later in training.",
            )
