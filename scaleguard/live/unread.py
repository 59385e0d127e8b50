"""Finds the variables that look meant for ScaleGuard, but have no effect."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping

from ..autostart.environment import OF_TUNE, STOP_AFTER, TRIAL, UNHELD
from ..autostart.marker import FIRST_PROCESS, MARKER
from ..records.wording import printable
from .options import SWITCH, VARIABLES, switched

MISSPELLING = 0.75  # how alike a misspelt name is
OUR_VARIABLE = re.compile(r"SCALE_?GUARD(?:_+(.*))?", re.IGNORECASE)
# Kubernetes sets these for a service whose name begins like ours.
SERVICE_VARIABLE = re.compile(r"_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)$")
SAID = "SCALEGUARD_SAID"  # the warnings that `scaleguard run` has printed, so that no rank repeats them
INTERNAL = (STOP_AFTER, TRIAL, UNHELD, MARKER, FIRST_PROCESS, SAID, *OF_TUNE)
OTHER_WORDS = {
    f"{SWITCH}=0": "DISABLE DISABLED OFF SKIP",
    f"{SWITCH}=1 or {SWITCH}=0": "ENABLE ENABLED ON MODE",
    f"{SWITCH}_OUTPUT_DIR": "FOLDER PATH LOGDIR OUT OUTDIR LOGS",
    "`scaleguard run --apply FILE`": "APPLY TUNE TUNED SETTINGS",
    f"{SWITCH}_SUMMARY=0": "QUIET SILENT",
    "the level of the Python logger 'scaleguard'": "DEBUG VERBOSE LEVEL LOGLEVEL",
}


def unread_variables(environ: Mapping[str, str] = os.environ) -> Iterator[str]:
    """Says which variables look meant for us but have no effect, and what was probably meant."""
    if switched(environ) is not False:
        yield from (text for text in _unread(environ) if text not in environ.get(SAID, ""))


def _unread(environ: Mapping[str, str]) -> Iterator[str]:
    if switched(environ) is None and environ.get(SWITCH, "").strip():
        yield f"{SWITCH}={environ[SWITCH]!r} has no effect: it must be 1 or 0."
    known = list(VARIABLES.values())
    for variable in environ:
        ours = OUR_VARIABLE.fullmatch(variable)
        if ours and variable not in (SWITCH, *known, *INTERNAL) and not SERVICE_VARIABLE.search(variable):
            meant = _meant((ours[1] or "").upper(), known)
            advice = f"Did you mean {meant}?" if meant else f"The variables are {', '.join(known)}."
            yield printable(f"{variable} has no effect. {advice}")


def _meant(name: str, known: list[str]) -> str | None:
    options = [variable.removeprefix(f"{SWITCH}_") for variable in known]
    if close := difflib.get_close_matches(name, options, 1, MISSPELLING):
        return f"{SWITCH}_{close[0]}"
    by_word = {word: f"{SWITCH}_{option}" for option in options for word in option.split("_")}
    by_word |= {word: meant for meant, words in OTHER_WORDS.items() for word in words.split()}
    return next((by_word[word] for word in name.split("_") if word in by_word), None) if name else SWITCH
