"""What a report says beside its findings: lost time that is nobody's fault, or that the figures leave out."""

from collections.abc import Sequence

import numpy as np

from ..analyse.run import Run
from ..records import wording
from ..records.phases import OWN, PHASES, VALIDATION
from ..records.report import Finding
from ..records.steps import Array
from .background_saves import background_saves
from .chance import our_share
from .checkpoints import CLONE, holds_views, size_sentence
from .grading import limits
from .model.claims import BESIDE_THE_WORST
from .model.interval import Price
from .rule import timed
from .settings import batching_by_length

# Warm-up, or validation on all ranks, gets a note from this share of the run on.
LARGE_SHARE = 0.25
# Warm-up must also take this much longer than as many later steps, since every job takes a moment to start.
LONG_WARMUP_MS = 3000
# Many quick callbacks, or a trainer's own loop, take up to this long, and nothing in them is to blame.
UNNAMED_MS = 5.0


def unexplained_note(run: Run, lost_ms: Array, price: Price) -> str | None:
    """A note on the time that no finding accounts for, which `lost_ms` gives by round."""
    if price.cost < limits("", run.meta.thresholds)[0]:
        return None
    share = wording.price(price.cost, price.low, price.high)
    if not price.is_mostly_stalls:
        note = f"{share} of this run is unexplained: time is lost for no reason that a rule can name."
        if (ours := min(our_share(run), price.cost)) >= BESIDE_THE_WORST * price.cost:
            note += (
                f" Up to {wording.percent(ours)} went to ScaleGuard's own threads, which share rank 0's core."
            )
        return note
    rounds, worst = run.rounds, int(lost_ms.argmax())
    phases = rounds.phases[worst][:, OWN]
    rank, phase = np.unravel_index((phases - phases.min(axis=0)).argmax(), phases.shape)
    return (
        f"A few stalls cost {wording.percent(price.cost)} of this run, too few to blame anyone. The longest "
        f"was {wording.milliseconds(float(lost_ms[worst]))} in {PHASES[OWN[phase]]} on rank {rank}, near "
        f"step {int(rounds.first_step[worst]) + 1:,}."
    )


def warmup_note(run: Run) -> str | None:
    """Says why the job took far longer than its steps times the step time."""
    if not run.steps:
        return None
    if not run.warmed_up:
        return "The run has no steps after warm-up, so the figures are those of the warm-up."
    warmup = run.warmup
    warmup_ms, later_ms = (float(part.phases_ms.sum(axis=1).max()) for part in (warmup, run.totals))
    extra_ms = warmup_ms - warmup.job_steps * (run.step_ms or 0)
    if extra_ms < max(LONG_WARMUP_MS, LARGE_SHARE * (warmup_ms + later_ms)):
        return None
    extra = (warmup.phases_ms - run.phases_ms * warmup.steps[:, None]).max(axis=0)
    return (
        f"The figures leave out warm-up: {wording.count(round(warmup.job_steps), 'step')} that took "
        f"{wording.milliseconds(warmup_ms)}, mostly in {PHASES[max(OWN, key=lambda phase: extra[phase])]}."
    )


def validation_note(run: Run) -> str | None:
    """A note on validation that takes much of the run on all ranks. It is no fault, but may surprise."""
    if not timed(run) or not run.step_ms:
        return None
    share = float(run.phases_ms[run.recorded, VALIDATION].min()) / run.step_ms
    if share < LARGE_SHARE:
        return None
    if "data" in run.facts().unmeasured:  # Without a loader, validation is known only by the model's mode.
        return f"Validation, or collecting rollouts, takes {wording.percent(share)} of this run."
    return f"Validation takes {wording.percent(share)} of this run. If that is too much, validate less often."


def lost_steps_note(run: Run) -> str | None:
    if not (lost := run.meta.lost_steps):
        return None
    return (
        "The records of "
        f"{'up to ' * (len(set(lost.values())) > 1)}{wording.count(max(lost.values()), 'step')} of "
        f"{wording.ranks(sorted(lost))} did not reach rank 0 in time, and are lost."
    )


def padding_note(run: Run) -> str | None:
    if (padding := run.work.padding or 0) < LARGE_SHARE:
        return None
    return (
        f"{wording.percent(padding)} of the tokens are padding. To have less, pad each batch only to its "
        f"longest sequence, and {batching_by_length(run)}"
    )


def checkpoint_note(run: Run, findings: Sequence[Finding]) -> str | None:
    """A note on a checkpoint that is far too large. That wastes the disk even where it takes little time."""
    is_said = any(finding.fix == CLONE for finding in findings)
    return f"{size_sentence(run)} {CLONE}".lstrip() if holds_views(run) and not is_said else None


def background_save_note(run: Run, findings: Sequence[Finding]) -> str | None:
    is_said = any("saving_share" in finding.evidence for finding in findings)
    return saves.sentence if not is_said and (saves := background_saves(run.rounds)) else None


def applied_note(run: Run) -> str | None:
    facts = run.facts()
    groups = {"--apply has set": facts.applied, "--apply has found nothing to change for": facts.not_applied}
    said = [
        f"{opening} {', '.join(f'{name}={value}' for name, value in settings.items())}."
        for opening, settings in groups.items()
        if settings
    ]
    return " ".join(said) or None
