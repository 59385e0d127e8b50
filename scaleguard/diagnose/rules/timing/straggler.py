"""Reports ranks that are late step after step, or that alone are late again and again."""

from collections.abc import Iterator
from functools import partial

from ....analyse.device_use import stalling_phase, waits_for_host
from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMPUTE, PHASES
from ...chance import background_ms, is_computing, out_of_step_ms, slower_cores_ms
from ...evidence import busy_gpu_note, other_findings_note
from ...gil import gil_claim, held_up_ranks
from ...grading import least_cost
from ...lateness import why_late
from ...model.claims import Claim, Label, Loss
from ...model.judging import RESOLUTION_MS
from ...model.peers import Late, late_ranks, may_be_late
from ...rule import Rule, Stage, culprits, who

# A rank that is late on fewer of its steps than this is late only now and then.
ALWAYS = 0.9
# Another possible reason for the loss is mentioned from this share of the cost on.
NOTABLE = 1 / 3
BY_CHANCE = "ranks wait for each other now and then, for no known reason"
CORES = "the machine's cores are not equally fast, and it is not known whether that will last"
OUT_OF_STEP = "ranks that share a machine slow each other in different phases"


class Straggler(Rule):
    name = "straggler"
    may_be_the_host = True
    stage = Stage.PEERS
    in_brief = "{ranks} {are} slow in {phase}"
    detects = (
        "The same rank, or ranks, spend longer in a phase than their peers, and the peers are seen waiting "
        "for them. In a pipeline the peers are the ranks of the same stage. "
        "For `callbacks` it names the callback or handler. It names a function that only those "
        "ranks run, or another thread of theirs that holds the GIL, and otherwise says that the same code is "
        "slower there. Of stragglers that hide behind "
        "each other, each costs what fixing it adds once the worse ones are fixed, or they share the gain "
        "where they are about equally late; `cost_alone` in the evidence is the gain of fixing only the one."
    )
    matters = "Ranks meet at every gradient reduction, so the whole job runs at the pace of the slowest."
    fix = "Start at the function or callback that it names. Otherwise check the machine or its storage."
    false_alarms = (
        "Ranks that are meant to do different work, other than a pipeline's stages. The cores of a shared "
        "machine differ for seconds at a time. So where a CPU rank on its peers' machine is slower as such "
        "a core would be, the first 3 s that it loses do not count towards a warning. Nor does the time that "
        "ScaleGuard's own threads take from it."
    )

    def check(self, run: Run) -> Iterator[Claim]:
        rounds = run.rounds
        if (ranks := culprits(run, held_up_ranks(run))) and (claim := gil_claim(run, ranks)):
            yield claim
            rounds = rounds.without(claim.ms)
        if may_be_late(rounds, least_cost(run.meta.thresholds)):
            for late in late_ranks(rounds):
                yield Claim(late.ms, partial(_label, late), error_ms=late.error_ms)


def _label(late: Late, loss: Loss) -> Label:
    run, ranks, phase, means = loss.run, late.ranks, late.phase, loss.measured.means
    peers, late_share = late.compared(run.rounds)
    if on_host := waits_for_host(run, ranks, peers, list(late.ms)):
        phase, host_means = stalling_phase(run, ranks, peers, phase, loss.step_ms)
        means = means if host_means is None else host_means
    own_ms, peers_ms = float(means[ranks, phase].mean()), float(means[peers, phase].mean())
    reason = why_late(loss, ranks, peers, phase, on_host)
    may_be_cores = phase in COMPUTE and not reason.is_more_work
    doubts = _doubts(loss, ranks, peers, late_share, may_be_cores)
    if own_ms <= peers_ms:
        doubts["ranks would wait for each other once the other faults were fixed"] = loss.step_ms
    doubt = max(doubts, key=doubts.__getitem__) if sum(doubts.values()) > NOTABLE * loss.step_ms else None
    their, them, they_are = ("its", "it", "It is") if len(ranks) == 1 else ("their", "them", "They are")
    notable = [one for one in late.ms if loss.means[ranks, one].mean() >= RESOLUTION_MS]
    along = wording.listed(PHASES[one] for one in notable if one not in (*COMPUTE, late.phase))
    alone = f"Another rank is late too, so fixing only this wins {wording.percent(loss.cost_alone)}."
    return Label(
        ranks=ranks,
        phase=PHASES[phase],
        message=f"{who(run, ranks)} {wording.agree(ranks, 'spends')} {wording.milliseconds(own_ms)} a step "
        f"in {PHASES[phase]}{reason.place}; {their} peers spend {wording.milliseconds(peers_ms)} and then "
        f"wait for {them}.{other_findings_note(loss, ranks, phase)}",
        details=[
            f"{they_are} late on {wording.percent(late_share)} of steps.",
            f"The cost includes {along}, where the slowing is alike." if along else "",
            alone if loss.cost_alone < (1 - NOTABLE) * loss.price.cost else "",
            reason.sentence,
            busy_gpu_note(run),
            reason.functions.sentence,
        ],
        code=reason.functions.code,
        chance_ms=sum(doubts.values()),
        doubt=doubt or (BY_CHANCE if loss.price.is_vague else None),
        evidence={
            "hosts": sorted({run.facts(rank).host for rank in ranks}),
            "rank_ms": own_ms,
            "peers_ms": peers_ms,
            "late_share": late_share,
            "cost_alone": loss.cost_alone,
            **({"idle_in": PHASES[late.phase]} if phase != late.phase else {}),
            **reason.evidence,
            **reason.functions.evidence,
        },
        fix=reason.functions.fix(reason.fix),
    )


def _doubts(
    loss: Loss, ranks: list[int], peers: list[int], late_share: float, may_be_cores: bool
) -> dict[str, float]:
    """Other reasons for the loss, each with the milliseconds of a step that it could account for."""
    run, means = loss.run, loss.run.rounds.means
    if not is_computing(run, ranks, peers):
        return {}
    ours = f"ScaleGuard's own threads and sinks took part of that from {wording.ranks(ranks)}"
    doubts = {ours: background_ms(run, ranks, peers)}
    if may_be_cores and run.on_one_cpu_machine:
        has_changed = late_share < ALWAYS or run.whole is not None
        usual, slow = means[peers].mean(axis=0), means[ranks].mean(axis=0)
        doubts[CORES] = slower_cores_ms(loss, usual, slow, has_changed)
        if not doubts[CORES]:
            doubts[OUT_OF_STEP] = out_of_step_ms(loss, usual, slow)
    return doubts
