"""The JSON that the webhook gets."""

import html
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ...diagnose.endings import ending_words
from ...present.goodput import goodput_sentence
from ...present.update import Update
from ...records import wording
from ...records.report import Alert

# Discord takes no more than this, and the others take more.
MAX_TEXT = 2000
# A zero-width space after it keeps an @ from mentioning anyone, and a bracket from forming a Markdown link.
_ACTIVE = re.compile(r"@(?=\w)|\](?=\()")

Message = dict[str, Any]


def message(event: str, text: str, name: str, run: str | None, **fields: Any) -> Message:
    """The webhook's JSON for one event.

    `text` is escaped as Slack requires, and `mrkdwn=False` stops Slack from formatting it.
    """
    shown = _ACTIVE.sub("\\g<0>\u200b", wording.printable(f"ScaleGuard, {name or 'a job'}: {text}"))
    escaped = html.escape(shown, quote=False)
    if len(escaped) > MAX_TEXT:
        escaped = re.sub(r"&\w*$", "", escaped[: MAX_TEXT - 1]) + "…"
    return {"text": escaped, "mrkdwn": False, "event": event, "job": name, "run": run, **fields}


def of_alert(alert: Alert, name: str, run: str | None, step: int, hosts: list[str]) -> Message:
    finding = alert.finding
    details = [finding.message] * (alert.event != "withdrawn") + [f"Fix: {finding.fix}"] * (not alert.closes)
    text = "\n".join([alert.summary, *details])
    return message(alert.event, text, name, run, step=step, hosts=hosts, **msgspec.to_builtins(finding))


def of_update(update: Update, tells_of_restart: bool) -> Iterator[Message]:
    meta, step = update.run.meta, update.trainer_step if update.job_step is None else update.job_step
    name, run = meta.name or meta.script, update.report.run_dir
    # A killed job cannot post a message, so its next attempt reports the kill.
    if tells_of_restart and (job := update.goodput) and (before := job.attempts[-2]).state == "killed":
        text = f"Restarted. {before.ending} {goodput_sentence(job)}"
        yield message("restarted", text, name, run, step=step, attempt=len(job.attempts), goodput=job.goodput)
    # This comes before the last alerts, since the process may end before those are out.
    if update.final and meta.state == "failed":
        ranks = list(meta.endings[0].ranks) if meta.endings else []
        text = f"The job has failed. {ending_words(meta, f'step {step + 1:,}')}"
        yield message("failed", text, name, run, step=step, ranks=ranks)
    for alert in update.alerts:
        hosts = {meta.ranks[rank].host for rank in alert.finding.ranks if rank in meta.ranks}
        yield of_alert(alert, name, run, step, sorted(hosts))
    if update.final and meta.state == "finished" and update.open_findings:
        rules = list(dict.fromkeys(finding.rule for finding in update.open_findings))
        text = f"The job has finished, with {wording.listed(rules)} still open."
        yield message("finished", text, name, run, step=step, rules=rules)
