"""Says what a search has proven, whether it has finished or not."""

import statistics
from collections.abc import Collection

from msgspec.structs import replace

from ..records import wording
from ..records.report import Finding
from ..records.tuning import Edit, Tried, Tuning, settings_text, speedup_text
from .agenda import ALL, changes_numbers
from .change import Proposal
from .edits import edits_for
from .measured import Measured
from .pairs import MIN_GAIN, USUAL_PAIRS, Estimate
from .search import Comparison, Search


def result_of(
    search: Search, also: Collection[str], interrupted: bool, seconds: float, folder: str
) -> Tuning:
    fresh, stopped = search.confirmation, "the interruption" if interrupted else "the end of the budget"
    stopped = "a run failed" if search.failure else stopped
    is_confirmed = fresh is not None and fresh.is_proven
    is_refuted = fresh is not None and not is_confirmed and (fresh.is_over or len(fresh.gains) >= USUAL_PAIRS)
    winners = {} if is_refuted else search.winners
    won = [
        trial.estimate for _, trial in search.trials if trial.is_over and trial.is_proven and trial.estimate
    ]
    total = fresh.estimate if fresh and is_confirmed else Estimate.in_turn(won if winners else [])
    speedup, low, high = total.figures if total else (1.0, 1.0, 1.0)
    unchanged = [run for run in search.runs if not run.settings and not run.is_checked]
    first, last = search.runs[0].seen, search.latest(winners)
    findings = [one for one, _ in last.seen.report.problems if one.severity != "info"]
    trials = [
        _tried(proposal, trial, fresh if is_refuted else None, stopped) for proposal, trial in search.trials
    ]
    trials += [_untried(proposal, stopped) for proposal in search.agenda.waiting]
    if winners:
        verdict = f"With {settings_text(winners)}, the job trains {speedup_text(speedup, low, high)}."
        verdict += f" Fresh runs did not confirm that before {stopped}, so it may be too high." * (
            not is_confirmed
        )
        verdict += " That changes the numbers." * changes_numbers(winners)
    else:
        verdict = _without_winners(search, last, findings, stopped)
    tried = {name for proposal, _ in search.trials for name in proposal.settings}
    tried |= {name for proposal in search.agenda.waiting for name in proposal.settings}
    notes = [f"A run of settings that had worked before failed: {search.failure}."] * bool(search.failure)
    notes += [
        f"{name} does not apply to this job, so it was not tried."
        for name in also
        if name not in {ALL, *tried}
    ]
    return Tuning(
        verdict=verdict,
        speedup=speedup,
        speedup_low=low,
        speedup_high=high,
        confirmed=is_confirmed,
        pairs=len(fresh.gains) if fresh else 0,
        world_size=first.run.world_size,
        steps=len(search.runs[-1].steps.ms),
        step_ms=statistics.fmean(float(run.steps.ms.mean()) for run in unchanged[1:] or unchanged),
        settings=winners,
        datasets=sorted({name for rank in last.seen.notes.ranks for name in rank.datasets}),
        edits=edits_for(winners, first),
        trials=trials,
        promising=[_promising(one, search) for one in search.agenda.promising.values()],
        findings=findings,
        notes=notes,
        interrupted=interrupted,
        runs=len(search.runs),
        seconds=seconds,
        folder=folder,
    )


def _without_winners(search: Search, last: Measured, findings: list[Finding], stopped: str) -> str:
    if search.agenda.waiting or not all(trial.is_over for _, trial in search.trials):
        return f"Nothing was proven before {stopped}."
    if search.trials:
        tried = wording.count(len(search.trials), "change")
        return f"Nothing to keep: of {tried} tried, none is proven to be faster and to train the same."
    if findings:
        return f"Nothing was tried, since no setting of `tune` would fix this: {findings[0].headline}."
    if last.seen.report.healthy is None:
        return f"Nothing was tried, since the run shows no cause. {last.seen.report.verdict}"
    unless = " without changing the numbers" * bool(search.agenda.promising)
    return f"Nothing to gain{unless}: the job loses no time that a setting could win back, so none was tried."


def _tried(proposal: Proposal, trial: Comparison, refuted: Comparison | None, stopped: str) -> Tried:
    estimate, kept = trial.estimate, trial.is_over and trial.is_proven
    if trial.failure:
        reason = trial.failure
    elif kept and refuted:
        again = speedup_text(*refuted.estimate.figures) if refuted.estimate else ""
        kept, reason = False, refuted.failure or f"Fresh runs did not confirm the winners: they were {again}."
    elif kept:
        reason = f"Faster. {trial.sameness}"
    elif not trial.is_over or not estimate:
        reason = f"Not decided before {stopped}."
    elif max(trial.gains) < -MIN_GAIN:
        reason = "Slower in every pair."
    elif estimate.mean > estimate.margin:
        reason = f"It gains less than {wording.percent(MIN_GAIN)}."
    else:
        reason = "No gain that can be told from noise."
    speedup, low, high = estimate.figures if estimate and not trial.failure else (None, None, None)
    return replace(
        _untried(proposal, stopped),
        speedup=speedup,
        speedup_low=low,
        speedup_high=high,
        pairs=len(trial.gains),
        kept=kept,
        reason=reason,
    )


def _untried(proposal: Proposal, stopped: str) -> Tried:
    return Tried(
        change=settings_text(proposal.settings),
        settings=proposal.settings,
        why=proposal.why,
        changes_numbers=changes_numbers(proposal.settings),
        reason=f"Not tried before {stopped}.",
    )


def _promising(proposal: Proposal, search: Search) -> Edit:
    (edit,) = edits_for(proposal.settings, search.runs[0].seen)
    return replace(edit, note=f"{wording.sentence(proposal.why)}.")
