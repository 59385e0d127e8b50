"""The one sentence about a run, and whether it may be called healthy."""

import numpy as np

from ..analyse.functions import samples_of
from ..analyse.rounds import lower_quartile
from ..analyse.run import Run
from ..records import wording
from ..records.phases import OTHER, WAIT
from ..records.steps import Flag, Purpose
from .catalogue import rule_of
from .chance import our_share
from .code import main_functions
from .endings import ending_sentence
from .grading import limits
from .model.interval import Price
from .model.ledger import Balance
from .notes import LARGE_SHARE, UNNAMED_MS
from .rule import timed


def verdict(run: Run, diagnosis: Balance, unexplained: Price, rules_failed: bool) -> tuple[bool | None, str]:
    """Whether the run is healthy, which is None where that is not known, and the sentence."""
    serious = [f for f in diagnosis.findings if f.severity != "info" and f.explained_by is None]
    ending = ending_sentence(run)
    if serious:
        more = f" ({wording.count(len(serious) - 1, 'more problem')} below)" if len(serious) > 1 else ""
        return (
            False,
            f"{serious[0].severity.capitalize()}: {serious[0].headline}{more}.{ending and ' '}{ending}",
        )
    unknown = _unknown(run, diagnosis, unexplained, rules_failed)
    if ending:
        return None, f"{ending} {unknown or 'No fault was found before that.'}"
    if unknown:
        return None, unknown
    if ignored := dict.fromkeys(f.rule for f in diagnosis.ignored if f.severity != "info"):
        return True, f"Healthy, apart from what is ignored: {wording.listed(ignored)}."
    if (cost := max((finding.cost or 0 for finding in diagnosis.findings), default=0)) >= LARGE_SHARE:
        return True, f"Healthy: no lasting fault, but a passing one cost {wording.percent(cost)}."
    for finding in diagnosis.findings:
        if words := rule_of(finding).in_verdict:
            return True, f"Healthy in how it scales, but {words.format_map(finding.evidence)}."
    if cost:
        return True, "Healthy: no lasting fault, only the smaller points below."
    if unexplained.cost >= limits("", run.meta.thresholds)[1]:
        return True, "Healthy: no lasting fault, only the unexplained time below."
    return True, "Healthy: nothing is holding this job back."


def _unknown(run: Run, diagnosis: Balance, unexplained: Price, rules_failed: bool) -> str | None:
    """Why a run without a serious finding cannot be called healthy, or None if it can."""
    for rank, facts in run.meta.ranks.items():
        if facts.stopped_at_step is not None:
            where = f"on rank {rank} at step {facts.stopped_at_step:,}"
            return f"Not known to be healthy: measuring stopped {where}."
    if run.communication_gap and run.steps:
        return f"No fault found, but communication was not fully measured: {run.communication_gap}."
    if not timed(run):
        return f"Too short to judge: {wording.count(run.steps, 'step')} recorded."
    if run.totals.count(Flag.ESTIMATED).any() and run.step_ms:
        unseen = 1 - run.rounds.step_ms / run.step_ms
        if unseen >= limits("", run.meta.thresholds)[0]:
            return (
                f"No fault found, but {wording.percent(unseen)} of the run went into slow steps whose "
                "collectives were not timed."
            )
    if rules_failed:
        return "No fault found, but a rule failed."
    for finding in diagnosis.findings:
        if not finding.until_step and (finding.cost or 0) >= limits(finding.rule, run.meta.thresholds)[1]:
            return (
                f"Not known to be healthy: {finding.headline}, but that is too little evidence for a warning."
            )
    warning = limits("", run.meta.thresholds)[1]
    ours = our_share(run)  # Waiting caused by ScaleGuard's own threads is not the job's fault.
    for one in diagnosis.doubts:
        if one.doubted - ours >= warning:
            of = "of the run" if one.doubted == one.over_run.steady else "of each step now"
            lost = wording.percent(max(one.doubted, one.over_run.cost))
            return f"No fault found, but {lost} {of} is lost: {one.label.doubt}."
    waited = float(run.phases_ms[run.recorded, WAIT].min()) / (run.step_ms or 1)
    # Another rule covers filling and draining the pipeline. Any further wait of all stages is unexplained.
    if run.sources(Purpose.STAGES) and waited - run.rounds.share(run.rounds.filling_ms) >= warning:
        return (
            f"No fault found, but every pipeline stage waits for {wording.percent(waited)} of a step or more."
        )
    if unexplained.steady - ours >= warning:
        return (
            f"No fault found, but {wording.percent(unexplained.cost)} of the run is lost for no known reason."
        )
    if unexplained.cost >= LARGE_SHARE:
        share = wording.percent(unexplained.cost)
        return f"No lasting fault found, but a few stalls of unknown cause cost {share}."
    own = np.median(run.rounds.own / run.rounds.steps[:, None], axis=0, keepdims=True)
    [lead] = run.mesh.stages.each(lambda ms: lower_quartile(ms, axis=1) - ms, own)
    quickest = int(lead.argmax())
    ahead = min(lead[quickest], run.phases_ms[quickest, WAIT]) / run.rounds.step_ms
    if ahead >= warning:
        return (
            f"No fault found, but rank {quickest} is ahead of most ranks by {wording.percent(ahead)} of a "
            "step. Either it has less to do, or they are all slow."
        )
    for part in (run.rounds, run.rounds[run.rounds.stretches[-1]]):
        if (other_ms := float(part.means[:, OTHER].min())) >= max(UNNAMED_MS, LARGE_SHARE * part.step_ms):
            samples = samples_of(run.meta.profiles, range(run.world_size), int(part.first_step[0]) + 1)
            what = "and what it goes into is not known"
            for named in main_functions(samples, OTHER)[:1]:
                what = (
                    f"{wording.percent(named.time.ms / samples.total(OTHER).ms)} of that in "
                    f"{named.with_caller}"
                )
            return (
                f"No fault found, but {wording.percent(other_ms / part.step_ms)} of each step is in "
                f"`other`, {what}."
            )
    return None
