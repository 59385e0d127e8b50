"""The options of every integration: their defaults, their variables, and what counts as a valid value."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ..autostart.environment import STOP_AFTER, TRIAL, UNHELD
from ..autostart.marker import FIRST_PROCESS, MARKER
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records.meta import DEFAULT_OUTPUT_DIR
from ..records.report import SEVERITIES
from ..records.wording import printable

SWITCH = "SCALEGUARD"
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
SINK_NAMES = ("tensorboard", "clearml", "wandb", "mlflow", "loggers")
MISSPELLING = 0.75  # how alike a misspelt name is
OUR_VARIABLE = re.compile(r"SCALE_?GUARD(?:_+(.*))?", re.IGNORECASE)
# Kubernetes sets these for a service whose name begins like ours.
SERVICE_VARIABLE = re.compile(r"_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)$")
SAID = "SCALEGUARD_SAID"  # what `scaleguard run` has said of the variables, so that no rank repeats it
INTERNAL = (STOP_AFTER, TRIAL, UNHELD, MARKER, FIRST_PROCESS, SAID)
OTHER_WORDS = {
    f"{SWITCH}=0": "DISABLE DISABLED OFF SKIP",
    f"{SWITCH}=1 or {SWITCH}=0": "ENABLE ENABLED ON MODE",
    f"{SWITCH}_OUTPUT_DIR": "FOLDER PATH LOGDIR OUT OUTDIR LOGS",
    f"{SWITCH}_SUMMARY=0": "QUIET SILENT",
    "the level of the Python logger 'scaleguard'": "DEBUG VERBOSE LEVEL LOGLEVEL",
}
MAX_NAME_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class Options:
    name: str = ""
    output_dir: Path = Path(DEFAULT_OUTPUT_DIR)
    hang_timeout: float = 120.0  # well under NCCL's ten minutes, even once stretched
    batch_size: int | Callable[[Any], int] | None = None
    warmup_steps: int = 5
    sinks: tuple[Any, ...] | None = None  # names and Sinks; None takes whichever trackers are there
    summary: bool = True
    ignore: tuple[str, ...] = ()
    thresholds: tuple[tuple[str, float], ...] = ()
    rules: tuple[Any, ...] = ()
    baseline: str | None = None
    max_disk_mb: float = 256.0
    store: Any = None


def switched(environ: Mapping[str, str] = os.environ) -> bool | None:
    """Whether SCALEGUARD turns ScaleGuard on or off; None where it says neither."""
    value = environ.get(SWITCH, "").strip().lower()
    return True if value in YES else False if value in NO else None


def read_options(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Options:
    """Arguments that are None come from SCALEGUARD_<OPTION>, or else keep their default."""
    if switched(environ) is False:  # the way out must work whatever else is set
        environ = {}
    elif STOP_AFTER in environ:  # `scaleguard scale` has to find the run, whatever the script asks for.
        given = {**given, "output_dir": None} if environ.get(f"{SWITCH}_OUTPUT_DIR") else given
    values = {}
    for name, (check, parse) in _OPTIONS.items():
        variable = f"{SWITCH}_{name.upper()}"
        value, text = given.get(name), environ.get(variable, "").strip()
        try:
            if value is not None:
                values[name] = check(value)
            elif text and parse:
                values[name] = check(_parsed(parse, text))
        except _Wrong as wrong:
            quoted = f"{name}={value!r}" if value is not None else f"{variable}={text!r}"
            raise ScaleGuardError(f"{quoted}: {wrong}") from None
    values["output_dir"] = Path(os.path.abspath(values.get("output_dir", Options.output_dir)))
    options = Options(**values)
    if options.ignore or options.thresholds or options.rules:
        _check_rule_names(options)
    return options


def unread_variables(environ: Mapping[str, str] = os.environ) -> Iterator[str]:
    """Says which variables look meant for us but have no effect, and what was probably meant."""
    if switched(environ) is not False:
        yield from (text for text in _unread(environ) if text not in environ.get(SAID, ""))


def _unread(environ: Mapping[str, str]) -> Iterator[str]:
    if switched(environ) is None and environ.get(SWITCH, "").strip():
        yield f"{SWITCH}={environ[SWITCH]!r} has no effect: it must be 1 or 0."
    known = [f"{SWITCH}_{name.upper()}" for name, (_, parse) in _OPTIONS.items() if parse]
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


class _Wrong(Exception):
    """What a value should have been."""


def _parsed(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError:
        return text  # the check then says what is wanted


def _folder(value: Any) -> Path:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise _Wrong("must be the path of a local folder")
    try:
        return local_path(path)
    except ScaleGuardError as error:
        raise _Wrong(error) from None


def _name(value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME_LENGTH:
        raise _Wrong(f"must be a text of up to {MAX_NAME_LENGTH} characters")
    return printable(value.strip())


def _positive(unit: str) -> Callable[[Any], float]:
    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
            raise _Wrong(f"must be a positive number of {unit}")
        return min(float(value), 1e9)

    return check


def _whole(value: Any, least: int, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise _Wrong(f"must be a whole number from {least} up{otherwise}")
    return int(value)


def _batch_size(value: Any) -> Any:
    return value if callable(value) else _whole(value, 1, ", or a function from a batch to its samples")


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _Wrong("must be True or False")
    return value


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _sinks(value: Any) -> tuple[Any, ...]:
    sinks: list[Any] = []
    for sink in _several(value):
        if not (sink in SINK_NAMES if isinstance(sink, str) else _is_sink(sink)):
            raise _Wrong(f"must list {', '.join(map(repr, SINK_NAMES))} or instances of scaleguard.Sink")
        if sink not in sinks:
            sinks.append(sink)
    return tuple(sinks)


def _is_sink(value: Any) -> bool:
    from ..present.update import Sink

    return isinstance(value, Sink)


def _names(value: Any) -> tuple[str, ...]:
    names = tuple(getattr(one, "name", one) for one in _several(value))  # A rule may stand for its name.
    if not all(isinstance(name, str) for name in names):
        raise _Wrong("must list the names of rules")
    return names


def _thresholds(value: Any) -> tuple[tuple[str, float], ...]:
    example = "such as {'warning': 0.2, 'straggler.critical': 0.5} (in a variable: warning=0.2)"
    if not isinstance(value, Mapping) or any(str(key).rpartition(".")[2] not in SEVERITIES for key in value):
        raise _Wrong(f"must map a severity, or a rule and a severity, to a share of wall time, {example}")
    for share in value.values():
        if (
            isinstance(share, bool)
            or not isinstance(share, Real)
            or math.isnan(share)
            or not 0 < float(share) <= 1
        ):
            raise _Wrong(f"shares lie above 0 and up to 1, {example}")
    for prefix in {key[: key.rfind(".") + 1] for key in value}:
        keys = [prefix + severity for severity in SEVERITIES if prefix + severity in value]
        if (shares := [value[key] for key in keys]) != sorted(shares):
            meant = ",".join(
                f"{key}={share:g}" for key, share in zip(keys, sorted(map(float, shares)), strict=True)
            )
            raise _Wrong(f"a worse severity cannot begin at a lower cost. Did you mean {meant}?")
    return tuple((key, float(share)) for key, share in value.items())


def _rules(value: Any) -> tuple[Any, ...]:
    from ..diagnose.rule import Rule

    rules = _several(value)
    if not all(isinstance(rule, Rule) and isinstance(getattr(rule, "name", None), str) for rule in rules):
        raise _Wrong("must list instances of scaleguard.Rule, each with a name")
    return rules


def _baseline(value: Any) -> str:
    path = _folder(value)
    return os.path.abspath(path) if os.path.exists(path) else str(path)


def _store(value: Any) -> Any:
    address = re.fullmatch(r".+:(\d{1,5})", value) if isinstance(value, str) else None
    if not (hasattr(value, "compare_set") or (address and 0 < int(address[1]) < 2**16)):
        raise _Wrong("must be a torch.distributed.Store, or 'host:port' for one that rank 0 opens")
    return value


def _words(text: str) -> list[str]:
    return [] if text.lower() == "none" else text.replace(",", " ").split()


def _shares(text: str) -> dict[str, float]:
    """Reads "warning=0.2,straggler.critical=0.5"."""
    return {key: float(share) for key, share in (word.split("=") for word in _words(text))}


def _yes_or_no(text: str) -> Any:
    return text.lower() in YES if text.lower() in YES + NO else text


# Each option's check, and how its variable is read where it has one.
_OPTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[str], Any] | None]] = {
    "name": (_name, str),
    "output_dir": (_folder, str),
    "hang_timeout": (_positive("seconds"), float),
    "batch_size": (_batch_size, int),
    "warmup_steps": (lambda value: _whole(value, 0), int),
    "sinks": (_sinks, _words),
    "summary": (_flag, _yes_or_no),
    "ignore": (_names, _words),
    "thresholds": (_thresholds, _shares),
    "rules": (_rules, None),
    "baseline": (_baseline, str),
    "max_disk_mb": (_positive("megabytes"), float),
    "store": (_store, str),
}


def _check_rule_names(options: Options) -> None:
    from ..diagnose.catalogue import built_in_rules, no_such_rule

    known = set(built_in_rules())
    for rule in options.rules:
        if rule.name in known:
            raise ScaleGuardError(f"rules: the name {rule.name!r} is taken")
        known.add(rule.name)
    named = [("ignore", name) for name in options.ignore]
    named += [("thresholds", key.rpartition(".")[0]) for key, _ in options.thresholds if "." in key]
    for option, name in named:
        if name not in known:
            raise ScaleGuardError(f"{option}: {no_such_rule(name)}")
