"""Reports a job with a fixed number of steps, which more ranks do not shorten."""

from collections.abc import Iterator

from ....analyse.run import Run
from ...rule import Cause, Rule, for_trainer


class FixedStepBudget(Rule):
    name = "fixed-step-budget"
    immediate = True
    detects = (
        "Several ranks train for a fixed number of steps (`max_steps`, `max_iters`). This is information "
        "only."
    )
    matters = (
        "Such a job ends no sooner with more ranks. It sees more samples instead, which is easily taken for "
        "a fault."
    )
    fix = "To finish sooner, divide the steps or the batch size per rank by the number of ranks."
    false_alarms = "The budget was already divided."

    def check(self, run: Run) -> Iterator[Cause]:
        budget, replicas = run.facts().step_budget, run.mesh.replicas
        if budget and replicas > 1 and not run.meta.duplicates.groups:
            steps = -(-budget // replicas)
            setting = for_trainer(
                run,
                f"{steps:,} steps",
                lightning=f"Trainer(max_steps={steps})",
                ignite=f"run(max_iters={steps})",
                transformers=f"TrainingArguments(max_steps={steps})",
            )
            yield Cause(
                at_least="info",
                message=f"The job stops after a fixed {budget:,} steps, so {replicas} ranks give it "
                f"{replicas} times the samples rather than less time. Judge scaling by samples per second.",
                evidence={"steps": budget, "replicas": replicas},
                fix=f"To finish sooner instead, divide the batch size per rank by {replicas}, or the steps: "
                f"{setting}.",
            )
