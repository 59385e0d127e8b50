"""Says in words how a run ended, where that was not as planned."""

from datetime import datetime, timezone

from ..analyse.run import Run
from ..records import wording
from ..records.launch import DIED, EXIT_STATUS, HUNG, LEFT, SIGTERM, SILENT, UNRECORDED, Ending
from ..records.meta import RunMeta
from .rule import named_ranks, who

# No clock gives more seconds since 1970 than these, and `datetime` could not show them.
LATEST_TIME = 1e11


def step_of(run: Run, ending: Ending) -> int:
    """The step at which the run ended, or the last recorded step if the ending was not observed."""
    return max(ending.step or run.steps + run.steps_without_records, 1)


def ending_sentence(run: Run) -> str:
    """A sentence on how the run ended. It is empty if the run is still going or ended normally."""
    endings = run.meta.endings
    sentence = ending_words(run.meta, f"step {step_of(run, endings[0]):,}" if endings else "")
    if endings and (last := endings[-1]).how == LEFT:
        sentence += f" {who(run, last.ranks)} had left training at step {last.step:,}, without an exception."
    return sentence


def ending_words(meta: RunMeta, step: str) -> str:
    """The likeliest cause of the ending, which came at `step`."""
    if not meta.endings:
        return "Ended in an exception." * (meta.state == "failed")
    first = meta.endings[0]
    if first.how == DIED and first.ranks:
        return f"The job died at {step}: r{named_ranks(meta, first.ranks)[1:]} went first."
    if first.how == DIED:
        return f"The job died at {step}{'' if first.step else ' or soon after'}."
    if first.how == SILENT:
        return f"The job died or froze at {step} or soon after{_last_heard(meta)}."
    if first.how == UNRECORDED:
        return f"Not known to be healthy: the records stop at {step}, without an ending{_last_heard(meta)}."
    if first.how == HUNG:
        return "ScaleGuard ended the hung job, as `on_hang` asks."
    where = f"on {wording.ranks(first.ranks)} at {step}"
    if first.how == SIGTERM:
        return f"Ended by SIGTERM {where}."
    if first.how.startswith(EXIT_STATUS):
        return f"Ended with {first.how} {where}."
    return f"Ended in an exception {where}{f': {first.how}' if first.how else ''}."


def death_sentence(run: Run) -> str:
    first = run.meta.endings[0]
    if first.how not in (DIED, SILENT):
        return f"{ending_sentence(run)} The other ranks were then killed."
    is_unseen = not first.ranks and run.world_size > 1 and run.meta.endings[-1].how != LEFT
    unknown = " Nobody saw which rank went first." * is_unseen
    return (
        f"{ending_sentence(run)} Dying without an exception points to SIGKILL, SIGTERM or a crash.{unknown}"
    )


def _last_heard(meta: RunMeta) -> str:
    if not 0 < meta.heard_at < LATEST_TIME:
        return ""
    at = datetime.fromtimestamp(meta.heard_at, timezone.utc)
    return f"; it was last heard from at {at:%Y-%m-%d %H:%M:%S} UTC"
