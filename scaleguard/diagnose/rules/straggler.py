"""The same rank is late, step after step."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...analyse.device_use import hidden_host_ms, main_host_phase, waits_for_host
from ...analyse.growth import steady_growth
from ...analyse.rounds import Rounds
from ...analyse.run import Run
from ...records import wording
from ...records.phases import (
    ASIDE,
    CALLBACKS,
    CHECKPOINT,
    COMPUTE,
    DATA,
    OTHER,
    PHASES,
    TO_DEVICE,
    VALIDATION,
    WAIT,
)
from ...records.steps import Array
from ..evidence import (
    background_share,
    busy_gpu_note,
    fills_a_window,
    is_computing,
    run_less_often,
    slower_cores,
    slowest_span,
)
from ..rule import FLOOR_MS, HICCUPS_IN_ONE_PLACE, Cause, Rule, Stage, costs, timed, who
from .memory_growth import MIN_BYTES, SERIES

# A family is phases that one fault slows together, as a slow device does COMPUTE. It makes one finding.
FAMILIES = [[DATA], [TO_DEVICE], [CALLBACKS], [VALIDATION], [CHECKPOINT], [OTHER]]
# A rank that exceeds its peers by less than this share of the step cannot be worth a finding.
MIN_EXCESS = 0.03
# Ranks always differ a little. One is named beside a worse one only with this share of that one's excess,
# or with an excess that would be worth a warning by itself.
MIN_SHARE_OF_WORST, PLAIN_EXCESS = 0.25, 0.1
# Late in this share of rounds is a habit. Less needs more rounds to tell from chance: see MIN_Z.
UNFAILINGLY, ALWAYS, MOSTLY = 0.95, 0.9, 0.7
MIN_Z = 3.0
# A rank that is late only now and then must be so this often, and this many times more than any other.
MIN_EPISODES, MIN_DOMINANCE = 5, 4.0
# A phase's excess may differ by this share from what the slowing of compute would give it.
SAME_FACTOR = 0.6
# Inputs this much larger than the peers' are worth pointing out.
LARGER_INPUT = 1.15
# From this share on, the time that earlier rules took makes the message differ visibly from the table.
OTHER_FINDINGS = 0.2
# From this share of the cost on, ScaleGuard's own threads are given as the reason for doubt.
OWN_DOING = 1 / 3

FIXES = {
    DATA: "Check that rank's storage, its loader workers and the shard it reads.",
    TO_DEVICE: "Check what that rank does to a batch before the model sees it, and its link to the device "
    "(pin_memory=True, PCIe width, NUMA node).",
    CALLBACKS: run_less_often("it"),
    VALIDATION: "Share validation among all ranks, or validate less often.",
    CHECKPOINT: "Save less often, to faster storage, or asynchronously.",
    OTHER: "Look for code that only that rank runs, outside the model and the callbacks.",
}
COMPUTE_FIX = "Check that machine and its device (clocks, cooling, other processes), or exclude it."
HOST_FIX = "Check that rank's Python and its CPU (code that only it runs, other processes), not its GPU."
SAME_HOST_FIX = "Check that rank's device or cores (clocks, cooling, other processes)."


@dataclass(frozen=True)
class _Suspects:
    ranks: list[int]
    peers: Array
    phase: int
    family: list[int]
    removed: Array  # [round, rank]
    late_share: float


class Straggler(Rule):
    name = "straggler"
    stage = Stage.STRAGGLER
    detects = (
        "The same rank, or ranks, spend longer in a phase than their peers, and the peers are seen waiting "
        "for them. For `callbacks` it names the callback or handler. It names a function that only those "
        "ranks run, and otherwise says that the same code is slower there. Of stragglers that hide behind "
        "each other, each costs what fixing it adds once the worse ones are fixed, or they share the gain "
        "where they are about equally late; `cost_alone` in the evidence is the gain of fixing only the one."
    )
    matters = "Ranks meet at every gradient reduction, so the whole job runs at the pace of the slowest."
    fix = "Start at the function or callback that it names. Otherwise check the machine or its storage."
    false_alarms = (
        "Ranks that are meant to do different work, such as unequal pipeline stages. The cores of a shared "
        "machine differ for seconds at a time. So a CPU rank on the same host as its peers is named only "
        "after 15 s if it is slower in everything, or less than twice as slow on only some steps. The time "
        "that ScaleGuard's own threads take from a CPU rank does not count towards a warning."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if run.world_size == 1 or not timed(run):
            return
        rounds = run.rounds
        means = rounds.per_step(rounds.phases)
        found = [
            suspects for family in _families(run, means) for suspects in _suspects(rounds, means, family)
        ]
        found.sort(key=lambda suspects: -rounds.per_step(suspects.removed).max())
        alone = [rounds.price(suspects.removed) for suspects in found]
        for suspects, cost, cost_alone in zip(found, _shared_costs(run, found, alone), alone, strict=True):
            # Nobody is seen to wait for a rank that hides behind a worse one, so it must be plainly late.
            if cost_alone < MIN_EXCESS and suspects is not found[0] and suspects.late_share < UNFAILINGLY:
                continue
            yield _cause(run, means, suspects, cost, cost_alone)


def _families(run: Run, means: Array) -> list[list[int]]:
    """Compute is one family, unless its phases are slow on different ranks or since different times."""
    plain_ms = PLAIN_EXCESS * run.rounds.step_ms
    over = means[:, COMPUTE] - _quartile(means[:, COMPUTE])
    apart = over[means[:, COMPUTE].sum(axis=1).argmin()].max() >= plain_ms
    if run.whole and (earlier := run.whole.rounds.first_step < run.rounds.first_step[0]).any():
        whole, worst = run.whole.rounds, over.sum(axis=1).argmax()
        then = whole.phases[earlier][..., COMPUTE].sum(axis=0) / whole.steps[earlier].sum()
        now, before = over[worst], (then - _quartile(then))[worst]
        apart |= (before >= plain_ms / 2).any() and ((now >= plain_ms) & (before < now / 3)).any()
    if apart:
        return [[phase] for phase in COMPUTE] + FAMILIES
    along = _slowed_along(run, means)
    return [COMPUTE + along] + [family for family in FAMILIES if family[0] not in along]


def _slowed_along(run: Run, means: Array) -> list[int]:
    """The phases that are slower by about the same factor as compute on every rank, as on slow cores."""
    usual = _quartile(means)
    excess = means - usual
    compute_ms = excess[:, COMPUTE].sum(axis=1)
    worst = int(compute_ms.argmax())
    is_plain = compute_ms[worst] >= PLAIN_EXCESS * run.rounds.step_ms
    if run.facts().device.kind != "cpu" or not is_plain or not slower_cores(usual, means[worst]):
        return []
    expected = np.outer(compute_ms, usual / usual[COMPUTE].sum())
    fits = np.abs(excess - expected).max(axis=0) < SAME_FACTOR * expected[worst]
    along = [phase for [phase] in FAMILIES if fits[phase] and excess[worst, phase] >= FLOOR_MS]
    return along if excess[worst, along].sum() <= compute_ms[worst] else []


def _quartile(values: Array) -> Array:
    """The lower quartile over ranks: the peers' pace even when most ranks are the slow ones."""
    return np.sort(values, axis=0)[(len(values) - 1) // 4]  # type: ignore[no-any-return]


def _suspects(rounds: Rounds, means: Array, family: list[int]) -> Iterator[_Suspects]:
    mean = means[:, family].sum(axis=1)
    extra_ms = mean - _quartile(mean)
    beside_worst = min(extra_ms.max() * MIN_SHARE_OF_WORST, PLAIN_EXCESS * rounds.step_ms)
    notable = extra_ms >= max(FLOOR_MS, MIN_EXCESS * rounds.step_ms, beside_worst)
    if not notable.any():
        return
    values = rounds.of(family)
    peers = np.flatnonzero(~notable)
    extra_ms = mean - mean[peers].mean()
    over = values - values[:, peers].mean(axis=1, keepdims=True)
    above = np.maximum(over, 0)
    late_share = rounds.per_step((over > extra_ms * rounds.steps[:, None] / 3) * rounds.steps[:, None])
    z = over.mean(axis=0) / np.maximum(over.std(axis=0), 1e-9) * math.sqrt(len(rounds))
    guilty = notable & (
        (late_share >= ALWAYS) | ((late_share >= MOSTLY) & (z >= MIN_Z + math.log10(len(mean))))
    )
    if family[0] not in ASIDE:  # occasional callbacks, validation and checkpoints are `slow-callback`
        guilty |= _episodic(rounds, values, notable, guilty)
    removed = above * (extra_ms / np.maximum(rounds.per_step(above), 1e-9))
    main = [phase for phase in family if phase in COMPUTE] or family
    worst = np.array(main)[(means[:, main] - means[peers][:, main].mean(axis=0)).argmax(axis=1)]
    for phase in main:
        if (chosen := guilty & (worst == phase)).any():
            ranks = np.flatnonzero(chosen).tolist()
            yield _Suspects(ranks, peers, phase, family, removed * chosen, float(late_share[chosen].mean()))


def _episodic(rounds: Rounds, values: Array, notable: Array, guilty: Array) -> Array:
    """Ranks that are late only in some rounds, while the others practically never are."""
    clear = ~notable
    spikes = np.maximum(values - values[:, clear].min(axis=1, keepdims=True), 0)
    if clear.sum() == 1:  # a lone peer can only be measured against the suspects
        spikes = values - values.min(axis=1, keepdims=True)
    amount = rounds.per_step(spikes)
    episodes = spikes.sum(axis=0) ** 2 / np.maximum((spikes**2).sum(axis=0), 1e-9)
    found = (
        notable & ~guilty & (episodes >= MIN_EPISODES - 0.5) & (amount >= MIN_DOMINANCE * amount[clear].max())
    )
    # Several ranks that take turns are uneven load; ranks that are late together share a cause.
    together = rounds.per_step(spikes[:, found].max(axis=1, initial=0)) <= 1.5 * amount[found].max(initial=0)
    rivals = amount[notable & ~guilty & ~found].max(initial=0) * MIN_DOMINANCE > amount[found].min(
        initial=np.inf
    )
    return found & together & ~rivals  # type: ignore[no-any-return]


def _shared_costs(run: Run, found: list[_Suspects], alone: list[float]) -> list[float]:
    """What fixing each adds, worst first; or shares of the whole, where that would put a lesser one first."""
    rounds = run.rounds
    # Where a collective is not timed, its victims look slow too, and by just as much, so that nobody seems
    # to wait. Only observed waiting counts then.
    longest_wait = float(rounds.per_step(rounds.phases[..., WAIT].max(axis=1))) / rounds.step_ms
    if len(found) < 2 or run.communication_gap or longest_wait < PLAIN_EXCESS / 2:
        return alone
    fixed = [rounds.price(removed) for removed in itertools.accumulate(one.removed for one in found)]
    in_turn: list[float] = np.diff(fixed, prepend=0).tolist()
    if in_turn[0] >= max(in_turn):
        return [max(cost, 0) for cost in in_turn]
    extras_ms = [float(rounds.per_step(suspects.removed).max()) for suspects in found]
    return [fixed[-1] * extra_ms / sum(extras_ms) for extra_ms in extras_ms]


def _uneven_cores(run: Run, means: Array, suspects: _Suspects) -> bool:
    """Whether the suspects compute as a core does whose neighbour is busy, and have not done so for long."""
    rounds = run.rounds
    if suspects.phase not in COMPUTE or not run.on_one_cpu_host or not is_computing(run, suspects.ranks):
        return False
    usual, slow = means[suspects.peers].mean(axis=0), means[suspects.ranks].mean(axis=0)
    is_old, is_steady = fills_a_window(float(rounds.wall_ms @ rounds.weight)), suspects.late_share >= ALWAYS
    if not is_old and not is_steady:
        # A neighbour that comes and goes may slow the model's arithmetic alone, by at most half of a core.
        usual_ms = usual[COMPUTE].sum()
        if slow[COMPUTE].sum() - usual_ms <= suspects.late_share * usual_ms:
            return True
    return not (is_old and is_steady) and slower_cores(usual, slow)


def _leaks(run: Run, suspects: _Suspects) -> bool:
    """Whether the suspects compute on a CPU, and they alone hold ever more of its memory."""
    if suspects.phase not in COMPUTE or not is_computing(run, suspects.ranks):
        return False
    growth = steady_growth(run.series, SERIES["process"], MIN_BYTES)
    return bool(growth and np.flatnonzero(growth.per_step).tolist() == suspects.ranks)


def _cause(run: Run, means: Array, suspects: _Suspects, cost: float, cost_alone: float) -> Cause:
    rounds, ranks, phase = run.rounds, suspects.ranks, suspects.phase
    host, on_host = run.column("host_phases"), waits_for_host(run, ranks, suspects.peers, suspects.family)
    if on_host and host is not None:
        # The device's queue may run dry in a later phase than the one in which the host lost the time.
        lost = hidden_host_ms(run)
        lost = lost[ranks].mean(axis=0) - lost[suspects.peers].mean(axis=0)
        earlier = main_host_phase(lost)
        if phase in COMPUTE and lost[earlier] >= rounds.per_step(suspects.removed)[ranks].mean() * 0.8:
            phase = earlier
    shown = means if phase == suspects.phase or host is None else host
    own_ms, peers_ms = float(shown[ranks, phase].mean()), float(shown[suspects.peers, phase].mean())
    evidence = {
        "hosts": sorted({run.facts(rank).host for rank in ranks}),
        "rank_ms": own_ms,
        "peers_ms": peers_ms,
        "late_share": suspects.late_share,
        "cost_alone": cost_alone,
    }
    place, fix = PHASES[phase], FIXES.get(phase, COMPUTE_FIX if len(run.hosts) > 1 else SAME_HOST_FIX)
    if phase != suspects.phase:
        evidence["idle_in"] = PHASES[suspects.phase]
    if on_host and phase in COMPUTE:
        place, fix, evidence["on_host"] = f"{place}, with the GPU waiting for the host", HOST_FIX, True
    if phase == CALLBACKS and (span := slowest_span(run, ranks, suspects.peers.tolist())):
        evidence["callback"] = span[0]
        place += f", mostly in {span[0]}"
        fix = run_less_often(span[0])
    their, them = ("its", "it") if len(ranks) == 1 else ("their", "them")
    message = (
        f"{who(run, ranks)} {wording.agree(ranks, 'spends')} {wording.milliseconds(own_ms)} a step in "
        f"{place}; {their} peers spend {wording.milliseconds(peers_ms)} and then wait for {them}. "
        f"{costs(run, cost)} {'It is' if len(ranks) == 1 else 'They are'} late on "
        f"{wording.percent(suspects.late_share)} of steps."
    )
    if (elsewhere_ms := float(run.phases_ms[ranks, phase].mean()) - own_ms) > OTHER_FINDINGS * own_ms:
        message += f" Other findings account for {wording.milliseconds(elsewhere_ms)} more in that phase."
    if along := [PHASES[one] for one in suspects.family[len(COMPUTE) :]]:
        message += f" The cost includes {wording.listed(along)}, where the slowing is alike."
    if cost_alone < 0.8 * cost:
        message += f" Another rank is late too, so fixing only this wins {wording.percent(cost_alone)}."
    inputs, uneven_cores = rounds.per_step(rounds.input_size), False
    if phase in COMPUTE and inputs[ranks].mean() > LARGER_INPUT * inputs[suspects.peers].mean() > 0:
        evidence["input_ratio"] = ratio = float(inputs[ranks].mean() / inputs[suspects.peers].mean())
        message += f" {their.capitalize()} inputs are {ratio:.1f} times as large as the peers'."
        fix = "Give every rank the same amount of input: balance the shards by size, not by count."
    else:
        uneven_cores = _uneven_cores(run, means, suspects)
        if _leaks(run, suspects):
            evidence["memory_grows"] = True
            message += f" {their.capitalize()} memory also keeps growing, and fresh pages take time."
            fix = "Stop that growth first (see memory-growth), and only then check the machine."
    if suspects.phase in COMPUTE and len(suspects.family) == 1:
        evidence["one_phase"] = True
    doubt, background = None, background_share(run, ranks, suspects.peers.tolist())
    if uneven_cores:
        doubt = "the machine's cores are not equally fast, and it is not known whether that will last"
    elif background > OWN_DOING * cost:
        doubt = f"ScaleGuard's own threads and sinks took part of that from {wording.ranks(ranks)}"
    elif suspects.late_share < ALWAYS:
        doubt = "ranks wait for each other now and then, for no known reason"
    # A rank that hides behind another gains nothing alone, and its lateness has passed for a habit already.
    steady = rounds.price(suspects.removed, HICCUPS_IN_ONE_PLACE) / cost_alone if cost_alone > cost / 2 else 1
    return Cause(
        ranks=ranks,
        phase=PHASES[phase],
        cost=cost,
        sustained=0 if uneven_cores else cost * steady - background - FLOOR_MS / rounds.step_ms,
        doubt=doubt,
        message=message + busy_gpu_note(run),
        evidence=evidence,
        fix=fix,
        removed=rounds.in_phases(suspects.removed, suspects.family),
    )
