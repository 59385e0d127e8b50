"""Reports ranks that train without ever reducing their gradients."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ....records.steps import Flag, Purpose
from ...patience import has_lasted
from ...rule import Cause, Rule, for_trainer

# A step that moves this share of the model's size may be averaging weights or compressed gradients.
WEIGHT_SIZED = 0.1
SCALARS_BYTES = 64


class NoGradientSync(Rule):
    name = "no-gradient-sync"
    immediate = True
    spoils_speed = (
        "never reduced its gradients, so its ranks trained separate models and its speed is not real"
    )
    detects = (
        "Several ranks step their optimizers, but no gradients are ever reduced: the model is not wrapped, "
        "or is called past its wrapper. It stays silent where some communication could not be observed."
    )
    matters = (
        "Each rank trains a model of its own. The job looks fast, and all but one rank's work is thrown away."
    )
    fix = "Wrap the model in DistributedDataParallel, and call the wrapper rather than its `.module`."
    false_alarms = (
        "Independent models trained side by side. Local SGD of your own, from 24 updates or 15 s until its "
        "first averaging."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        trained = (run.ever(Flag.UPDATED) > 0) & (run.ever(Flag.BACKWARD) > 0)
        if run.world_size == 1 or not trained.all() or run.ever(Flag.REDUCED).any():
            return
        if run.model_parallel or run.ever(Flag.UNOBSERVED).max() > run.warmed_up:
            return
        model = run.facts().model
        if run.meta.replicas.rejoin or run.counters().local_sgd or not has_lasted(run, 0):
            return
        sources = [*run.warmup.sources.values(), *run.totals.sources.values()]

        moved = max(
            (
                source.peak_bytes
                for source in sources
                if source.purpose not in (Purpose.TRAINER, Purpose.SAVING)
            ),
            default=0,
        )
        if moved > max(SCALARS_BYTES, WEIGHT_SIZED * model.gradient_bytes) and model.parallelism != "ddp":
            return
        if model.parallelism == "ddp":
            why = (
                "The model has a DistributedDataParallel wrapper, but the step calls past it or never "
                "leaves no_sync()."
            )
            fix = "Call the wrapper itself, not its .module, and leave no_sync() before the optimizer steps."
        elif model.parallelism == "horovod":
            why = "The optimizer is not wrapped."
            fix = for_trainer(
                run,
                "Wrap the optimizer in hvd.DistributedOptimizer.",
                ignite="Wrap the optimizer: idist.auto_optim(optimizer).",
            )
        else:
            why = "The model is not wrapped for distributed training."
            fix = "Wrap the model in DistributedDataParallel" + for_trainer(
                run,
                ".",
                lightning=": Trainer(strategy='ddp').",
                ignite=": idist.auto_model(model).",
                transformers=": the Trainer does so if it is started by torchrun, and on CPUs has "
                "use_cpu=True.",
                accelerate=": model = accelerator.prepare(model).",
                fabric=": model = fabric.setup(model), with Fabric(strategy='ddp').",
            )
        yield Cause(
            at_least="critical",
            message=f"{wording.count(run.world_size, 'rank')} are training, but their gradients are never "
            f"reduced, so each learns a model of its own. {why}",
            evidence={"optimizer_steps": int(run.ever(Flag.UPDATED).min()), "parallelism": model.parallelism},
            fix=fix,
        )
