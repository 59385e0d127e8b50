"""Compares the checksums of the ranks' weights at each `Look`, which is one reading of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from ..records.weights import CHECKSUM, NOT_FINITE, Diverged, Look, Moment, Place, Replicas, Weight
from ..records.wording import MAX_LISTED

# A reading is compared without its missing ranks once this many later readings have begun to arrive.
MAX_WAITING = 64
# At most this many different checksums are compared, even if more ranks all differ.
MAX_VARIANTS = 8
# A difference counts once this many readings of a group have shown one.
MIN_LOOKS = 2
# After the first averaging, a second must come within this many times as many steps.
PERIODS = 3
# This bounds the memory, since a job may keep making new parameters.
MAX_PARAMETERS = 2**18


@dataclass(slots=True)
class _Compared:
    """One parameter in one group."""

    weight: Weight | None = None
    is_trained: bool = False
    equal_at: int | None = None
    differs_at: int | None = None  # It is None while the latest look shows no difference.
    reductions: int = 0  # DDP's, at the first difference


class WeightComparison:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._waiting: dict[Moment, dict[int, dict[int, Look]]] = {}  # by moment, group and rank
        self._heard: dict[Moment, set[int]] = {}
        self._groups: dict[int, dict[int, _Compared]] = defaultdict(dict)
        self._differing: Counter[int] = Counter()  # by group: the looks that have shown a difference
        self._odd: dict[int, tuple[list[int], bool]] = {}  # by group: the minority, and whether rates differ
        self._rejoins: dict[Place, list[int]] = {}  # the first steps after which weights were equal again
        self._count = self._step = self._reductions = 0

    def add(self, rank: int, looks: tuple[Look, ...]) -> None:
        for look in looks:
            if look.checksums:
                self._waiting.setdefault(look.moment, {}).setdefault(look.group, {})[rank] = look
                self._heard.setdefault(look.moment, set()).add(rank)
            for label in look.withdrawn:
                self._of(look.group, label).weight = None
            for label, weight in look.described.items():
                self._of(look.group, label).weight = weight
            for label in look.trained:
                self._of(look.group, label).is_trained = True
        if len(self._waiting) > MAX_WAITING:
            self._compare_waiting(MAX_WAITING // 2)

    def result(self, final: bool) -> Replicas:
        self._compare_waiting(0 if final else MAX_WAITING)
        by_place: dict[Place, list[tuple[int, _Compared, Weight]]] = {}
        for group in (group for group, looks in self._differing.items() if looks >= MIN_LOOKS):
            for one in self._groups[group].values():
                if one.weight and one.is_trained and one.differs_at is not None:
                    by_place.setdefault(one.weight.place, []).append((group, one, one.weight))
        # A reloaded checkpoint makes the weights equal once, and an averaging does so again and again.
        averaged = {
            place for place, steps in self._rejoins.items() if steps[1:] or self._step <= PERIODS * steps[0]
        }
        diverged = tuple(
            self._diverged(place, found) for place, found in by_place.items() if place not in averaged
        )
        return Replicas(diverged, bool(averaged))

    def _of(self, group: int, label: int) -> _Compared:
        known = self._groups[group]
        if label not in known and self._count < MAX_PARAMETERS:
            known[label], self._count = _Compared(), self._count + 1
        return known.get(label) or _Compared()

    def _compare_waiting(self, kept: int) -> None:
        """Compares the readings that are complete, and all but the `kept` latest.

        A rank sends its readings in order, so those before a complete one will get no more ranks and are
        compared too.
        """
        moments = sorted(self._waiting)
        complete = [
            at + 1 for at, moment in enumerate(moments) if len(self._heard[moment]) == self._world_size
        ]
        for moment in moments[: max([len(moments) - kept, 0, *complete])]:
            del self._heard[moment]
            for group, looks in self._waiting.pop(moment).items():
                if len(looks) > 1:
                    self._compare(group, looks)

    def _compare(self, group: int, looks: dict[int, Look]) -> None:
        variants, step = Counter(look.checksums for look in looks.values()), looks[min(looks)].step
        common = variants.most_common(MAX_VARIANTS)
        by_label: dict[int, list[tuple[float, float, int]]] = {}
        for checksums, ranks in common:
            for label, checksum, slack in np.frombuffer(checksums, CHECKSUM).tolist():
                by_label.setdefault(label, []).append((checksum, slack, ranks))
        differs, self._step = False, step
        self._reductions = max(look.reductions for look in looks.values())
        for label, seen in by_label.items():
            sums, slacks, ranks_seen = zip(*seen, strict=True)
            one, spread = self._of(group, label), max(sums) - min(sums)
            if spread > max(slacks):
                if one.differs_at is None:
                    one.differs_at, one.reductions = step, self._reductions
                differs |= one.is_trained
            elif not spread and sum(ranks_seen) == len(looks) and sums[0] != NOT_FINITE:
                if one.weight and one.is_trained and one.differs_at is not None:
                    place = one.weight.place
                    self._rejoins[place] = sorted({*self._rejoins.get(place, ()), step})[:2]
                one.equal_at, one.differs_at = step, None
        if differs:
            self._differing[group] += 1
            usual, ranks = common[0]
            minority = [
                rank for rank, look in looks.items() if look.checksums != usual and 2 * ranks > len(looks)
            ]
            self._odd[group] = minority, len({look.rate for look in looks.values()}) > 1

    def _diverged(self, place: Place, found: list[tuple[int, _Compared, Weight]]) -> Diverged:
        # Groups that hold different shards have the same names, so one group stands for all.
        most = Counter(group for group, _, _ in found).most_common(1)[0][0]
        weights = [weight for group, _, weight in found if group == most]
        groups = {group for group, _, _ in found}
        minorities, rates_differ = zip(*(self._odd[group] for group in groups), strict=True)
        # The parameter that was first seen to differ dates the fault.
        first = min((one for _, one, _ in found), key=lambda one: one.differs_at or 0)
        return Diverged(
            place=place,
            names=tuple(weight.name for weight in weights[:MAX_LISTED]),
            count=len(weights),
            bytes=sum(weight.bytes for weight in weights),
            differs_at=first.differs_at or 0,
            equal_at=first.equal_at,
            ranks=tuple(sorted(set().union(*minorities))) if all(minorities) else (),
            rates_differ=any(rates_differ),
            is_still_reduced=self._reductions > first.reductions,
        )
