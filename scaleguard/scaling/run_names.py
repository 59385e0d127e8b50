"""Tells the runs of a comparison apart: by the names that the user gave, or by what differs between them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..records import wording
from .differences import HOSTS, UNSET

RANKS = "ranks"
# Runs are told apart by these settings first. Hosts come last, since a scheduler may change them every time.
FIRST, LAST = (RANKS, "batch size", "accumulation"), (HOSTS,)
# The user did not choose a folder's name that begins with a date, or that is the id of a ClearML task.
STAMP = re.compile(r"\d{8}-\d{6}|\d{4}-\d\d-\d\d|[0-9a-f]{32}")


@dataclass(frozen=True)
class RunName:
    given: str
    ranks: int  # 0 unless it sets the run apart
    details: tuple[str, ...] = ()  # other settings that set it apart
    fallback: str = ""  # used where no setting sets it apart

    @property
    def short(self) -> str:
        """For a table, as in "4 ranks, batch size 64"."""
        size = wording.count(self.ranks, "rank") if self.ranks else ""
        return ", ".join(filter(None, [self.given, size, *self.details, self.fallback]))

    @property
    def is_size(self) -> bool:
        return bool(self.ranks) and not (self.given or self.details or self.fallback)

    def subject(self, opening: bool = False) -> str:
        """For a sentence, as in "the run on 4 ranks with batch size 64". The user's name keeps its case."""
        words = [self.given or self.fallback or "the run"]
        if opening and not self.given and words[0].startswith(("the run", "run ")):
            words[0] = wording.sentence(words[0])
        words += [f"on {wording.count(self.ranks, 'rank')}"] * bool(self.ranks)
        words += [f"with {wording.listed(self.details)}"] * bool(self.details)
        return " ".join(words + [f"({self.fallback})"] * bool(self.given and self.fallback))


def name_runs(
    given: Sequence[str], settings: Sequence[dict[str, str]], folders: Sequence[str]
) -> list[RunName]:
    """A distinct name for each run. `settings` include RANKS. A folder that the user renamed gives a name."""
    paths = [os.path.abspath(folder).split(os.sep) for folder in folders]
    given = [name or _chosen(path[-1]) for name, path in zip(given, paths, strict=True)]
    keys = list(dict.fromkeys(key for own in settings for key in own if key not in LAST))
    keys = list(dict.fromkeys([*FIRST, *keys, *LAST]))
    everyone = range(len(given))
    names = []
    for index in everyone:
        # A run without a name must be told from the named ones too.
        alike = [other for other in everyone if other != index and given[index] in ("", given[other])]
        apart = {}
        for key in keys:
            value = settings[index].get(key, UNSET)
            if len(same := [other for other in alike if settings[other].get(key, UNSET) == value]) < len(
                alike
            ):
                apart[key], alike = value, same
        ranks = int(apart.pop(RANKS, settings[index][RANKS] if len(given) == 1 else 0))
        details = tuple(f"{key} {value}" for key, value in apart.items())
        parent = _chosen(paths[index][-2]) * all(paths[other][-2] != paths[index][-2] for other in alike)
        fallback = (parent or f"run {index + 1}") * bool(alike)
        names.append(RunName(given[index], ranks, details, fallback))
    return names


def _chosen(folder_name: str) -> str:
    return "" if STAMP.match(folder_name) else folder_name
