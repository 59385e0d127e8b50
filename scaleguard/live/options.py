"""The options of every integration: their defaults, their variables, and what counts as a valid value."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from ..autostart.environment import STOP_AFTER
from ..background.requests import is_address
from ..errors import ScaleGuardError
from ..paths import as_url, local_path
from ..records.meta import DEFAULT_OUTPUT_DIR
from ..records.report import SEVERITIES
from ..records.wording import printable

SWITCH = "SCALEGUARD"
YES_OR_NO = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
SINK_NAMES = ("tensorboard", "clearml", "wandb", "mlflow", "loggers", "prometheus", "webhook")
# Each of these sinks is switched on by the option of its name, whose value may be a secret.
ENDPOINTS = ("prometheus", "webhook")
MAX_NAME_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class Options:
    name: str = ""
    output_dir: Path = Path(DEFAULT_OUTPUT_DIR)
    hang_timeout: float = 120.0  # well under NCCL's ten minutes, even when doubled for the first step
    on_hang: Literal["explain", "exit"] = "explain"
    batch_size: int | Callable[[Any], int] | None = None
    flops_per_step: float | None = None
    peak_flops: float | None = None
    warmup_steps: int = 5
    sinks: tuple[Any, ...] | None = None  # names and Sinks; None takes whichever trackers are there
    prometheus: str | None = field(default=None, repr=False)  # an absolute path, or an address
    webhook: str | None = field(default=None, repr=False)
    summary: bool = True
    ignore: tuple[str, ...] = ()
    thresholds: tuple[tuple[str, float], ...] = ()
    rules: tuple[Any, ...] = ()
    baseline: str | None = None
    max_disk_mb: float = 256.0
    store: Any = None


def switched(environ: Mapping[str, str] = os.environ) -> bool | None:
    """Whether SCALEGUARD turns ScaleGuard on or off; None where it says neither."""
    return YES_OR_NO.get(environ.get(SWITCH, "").strip().lower())


def read_options(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Options:
    """Arguments that are None come from SCALEGUARD_<OPTION>, or else keep their default."""
    if switched(environ) is False:  # Switching ScaleGuard off must work even if other variables are invalid.
        environ = {}
    elif STOP_AFTER in environ:  # `scaleguard scale` has to find the run, whatever the script asks for.
        given = {**given, "output_dir": None} if environ.get(f"{SWITCH}_OUTPUT_DIR") else given
    values = {}
    for name, (wanted, read, parse) in _OPTIONS.items():
        value, text = given.get(name), environ.get(VARIABLES.get(name, ""), "").strip()
        try:
            if value is not None or (text and parse):
                values[name] = read(parse(text) if value is None and parse else value)
        except (ValueError, TypeError, KeyError, msgspec.ValidationError, ScaleGuardError) as error:
            quoted = f"{name}={value!r}" if value is not None else f"{VARIABLES[name]}={text!r}"
            quoted = quoted.partition("=")[0] if name in ENDPOINTS else quoted
            why = error if isinstance(error, ScaleGuardError) else f"must {wanted}"
            raise ScaleGuardError(f"{quoted}: {why}") from None
    values["output_dir"] = Path(os.path.abspath(values.get("output_dir", Options.output_dir)))
    for name in ENDPOINTS:
        if name in values.get("sinks", ()) and name not in values and switched(environ) is not False:
            raise ScaleGuardError(f"sinks={name!r} needs the option `{name}`, or {VARIABLES[name]}")
    if "sinks" in values:
        values["sinks"] = tuple(sink for sink in values["sinks"] if sink not in ENDPOINTS)
    if STOP_AFTER in environ:  # A trial run sends no alerts or metrics, and its command handles a hang.
        values = {name: value for name, value in values.items() if name not in (*ENDPOINTS, "on_hang")}
    options = Options(**values)
    if options.ignore or options.thresholds or options.rules:
        _check_rule_names(options)
    return options


def _typed(kind: Any) -> Callable[[Any], Any]:
    """A function that checks that a value is of type `kind`. NumPy numbers are accepted as Python's."""
    return lambda value: msgspec.convert(value.item() if isinstance(value, np.generic) else value, kind)


def _required(value: Any, is_valid: object) -> Any:
    if not is_valid:
        raise ValueError(value)
    return value


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _folder(value: Any) -> Path:
    return local_path(_typed(Annotated[str, Meta(pattern="^[^\0]+$")])(os.fspath(value)))


def _positive(value: Any) -> float:
    return float(min(_typed(Annotated[float, Meta(gt=0)])(value), 1e9))


def _flops(least: float) -> Callable[[Any], Any]:
    return lambda value: _typed(Annotated[float, Meta(ge=least, le=1e30)])(
        float(value) if type(value) is int and abs(value) <= 1e30 else value
    )


def _whole(least: int) -> Callable[[Any], Any]:
    return _typed(Annotated[int, Meta(ge=least, lt=2**31)])


def _sinks(value: Any) -> tuple[Any, ...]:
    sinks = _several(value)
    if others := [sink for sink in sinks if not (isinstance(sink, str) and sink in SINK_NAMES)]:
        from ..present.update import Sink

        _required(value, all(isinstance(sink, Sink) for sink in others))
    return tuple(sink for at, sink in enumerate(sinks) if sink not in sinks[:at])


def _thresholds(value: Any) -> tuple[tuple[str, float], ...]:
    share = _typed(Annotated[float, Meta(gt=0, le=1)])
    shares = {key: share(one) for key, one in dict(_required(value, isinstance(value, Mapping))).items()}
    _required(value, all(str(key).rpartition(".")[2] in SEVERITIES for key in shares))
    for prefix in {key[: key.rfind(".") + 1] for key in shares}:
        keys = [prefix + severity for severity in SEVERITIES if prefix + severity in shares]
        if (given := [shares[key] for key in keys]) != sorted(given):
            meant = ",".join(f"{key}={one:g}" for key, one in zip(keys, sorted(given), strict=True))
            raise ScaleGuardError(f"a worse severity cannot begin at a lower cost. Did you mean {meant}?")
    return tuple(shares.items())


def _rules(value: Any) -> tuple[Any, ...]:
    from ..diagnose.rule import Rule

    rules = _several(value)
    are_named = (isinstance(rule, Rule) and isinstance(getattr(rule, "name", None), str) for rule in rules)
    return tuple(_required(rules, all(are_named)))


def _store(value: Any) -> Any:
    address = re.fullmatch(r".+:(\d{1,5})", value) if isinstance(value, str) else None
    return _required(value, hasattr(value, "compare_set") or (address and 0 < int(address[1]) < 2**16))


def _address(value: Any) -> str:
    text = _typed(str)(value).strip().strip("\"'")
    return str(_required(text, is_address(text)))


def _file_or_address(value: Any) -> str:
    """Reads a path or an address. "host:port" counts as an address, as it does in Prometheus's tools."""
    text = _typed(str)(os.fspath(value)).strip()
    if re.fullmatch(r"[^/]+:\d{1,5}/?", text):
        return _address(f"http://{text}")
    return _address(text) if as_url(text.strip("\"'")) else os.path.abspath(_folder(text))


def _words(text: str) -> list[str]:
    return [] if text.lower() == "none" else text.replace(",", " ").split()


# For each option: what its value must do, how that is checked, and how its variable is read if it has one.
_OPTIONS: dict[str, tuple[str, Callable[[Any], Any], Callable[[str], Any] | None]] = {
    "name": (
        f"be a text of up to {MAX_NAME_LENGTH} characters",
        lambda value: printable(_typed(Annotated[str, Meta(max_length=MAX_NAME_LENGTH)])(value).strip()),
        str,
    ),
    "output_dir": ("be the path of a local folder", _folder, str),
    "hang_timeout": ("be a positive number of seconds", _positive, float),
    "on_hang": ("be 'explain' or 'exit'", _typed(Literal["explain", "exit"]), str.lower),
    "batch_size": (
        "be a whole number from 1 up, or a function from a batch to its samples",
        lambda value: value if callable(value) else _whole(1)(value),
        int,
    ),
    "flops_per_step": ("be a number of FLOPs from 1 up, such as 6e12", _flops(1), float),
    # No device is as slow as this, so a smaller number was meant as teraFLOPs.
    "peak_flops": ("be one device's FLOPs a second, such as 989e12 for 989 TFLOPS", _flops(1e6), float),
    "warmup_steps": ("be a whole number from 0 up", _whole(0), int),
    "sinks": (f"list {', '.join(map(repr, SINK_NAMES))} or instances of scaleguard.Sink", _sinks, _words),
    "prometheus": ("be a file, a folder, or a Pushgateway's http or https address", _file_or_address, str),
    "webhook": ("be an http or https address", _address, str),
    "summary": ("be True or False", _typed(bool), lambda text: YES_OR_NO[text.lower()]),
    "ignore": (
        "list the names of rules",  # A rule may be given in place of its name.
        lambda value: _typed(tuple[str, ...])([getattr(one, "name", one) for one in _several(value)]),
        _words,
    ),
    "thresholds": (
        "map a severity, or a rule and a severity, to a share of wall time above 0 and up to 1, such as "
        "{'warning': 0.2, 'straggler.critical': 0.5} (in a variable: warning=0.2)",
        _thresholds,
        lambda text: {key: float(share) for key, share in (word.split("=") for word in _words(text))},
    ),
    "rules": ("list instances of scaleguard.Rule, each with a name", _rules, None),
    "baseline": (
        "be the path of a local folder",
        lambda value: os.path.abspath(path) if os.path.exists(path := _folder(value)) else str(path),
        str,
    ),
    "max_disk_mb": ("be a positive number of megabytes", _positive, float),
    "store": ("be a torch.distributed.Store, or 'host:port' for one that rank 0 opens", _store, str),
}
VARIABLES = {name: f"{SWITCH}_{name.upper()}" for name, (*_, parse) in _OPTIONS.items() if parse}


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
