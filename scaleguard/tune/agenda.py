"""Keeps what is still to be tried, and in which order."""

from collections.abc import Collection

from ..records.tuning import Settings
from .change import Proposal, Seen, all_changes, changes_in

# A change that alters the numbers, or a further step of a winning one, must be able to win this share.
PROMISING = 0.1
# Any other is tried if it could win this share. Few fixes win all that they could.
WORTH_TRYING = 0.05
ALL = "all"


def changes_numbers(settings: Settings) -> bool:
    return any(change.changes_numbers for change in changes_in(settings))


class Agenda:
    def __init__(self, also: Collection[str]) -> None:
        """`also` has the changes to the numbers that the user has asked for, or ALL."""
        self.waiting: list[Proposal] = []
        self.promising: dict[str, Proposal] = {}
        self._also = also
        self._tried: list[Settings] = []
        self._broken: set[str] = set()
        # Since the latest win, these settings have been proposed, with whichever value.
        self._proposed: set[str] = set()

    def learn_from(self, seen: Seen, winners: Settings) -> None:
        """Adds the changes that `seen` suggests, which is a run with the winners applied."""
        for change in all_changes().values():
            for proposal in filter(None, map(self._without_broken, change.propose(seen))):
                is_new = proposal.settings not in self._tried and winners | proposal.settings != winners
                if not is_new or change.name in self._proposed:
                    continue
                is_doubtful = change.changes_numbers or change.name in winners
                is_worth_it = proposal.share >= (PROMISING if is_doubtful else WORTH_TRYING)
                if change.name in self._also or (
                    is_worth_it and (ALL in self._also or not change.changes_numbers)
                ):
                    self._add(proposal)
                elif is_worth_it:
                    self.promising[change.name] = proposal

    def take(self) -> Proposal | None:
        """Removes and returns the best proposal.

        Those that alter the numbers come last, as their check is laxer.
        """
        if not self.waiting:
            return None
        best = min(self.waiting, key=lambda one: (changes_numbers(one.settings), -one.share))
        self.waiting.remove(best)
        self._tried.append(best.settings)
        return best

    def broke(self, proposal: Proposal) -> None:
        """Notes that `proposal` crashed the job or changed its training, and queues its fallback.

        Settings that the fallback leaves out are not tried again.
        """
        fallback = proposal.fallback
        dropped = proposal.settings.keys() - (fallback.settings if fallback else ())
        self._broken |= dropped or proposal.settings.keys()
        if fallback:
            self._add(fallback)

    def start_over(self) -> None:
        """A change has won, so what was proposed for the slower job may no longer be worth trying."""
        self.waiting, self.promising, self._proposed = [], {}, set()

    def _without_broken(self, proposal: Proposal | None) -> Proposal | None:
        while proposal and self._broken & proposal.settings.keys():
            proposal = proposal.fallback
        return proposal

    def _add(self, proposal: Proposal) -> None:
        self.waiting.append(proposal)
        self._proposed.add(next(iter(proposal.settings)))
