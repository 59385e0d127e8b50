"""The file that `tune --save` writes and `run --apply` reads: one `name = value` on each line."""

import configparser
import difflib
import json
import math
import textwrap
from pathlib import Path

import msgspec
from msgspec import Struct, field

from ..errors import ScaleGuardError
from ..records.tuning import Settings, Tuning, Value, value_text
from ..records.wording import printable
from ..storage.documents import read_text
from .change import LOADER, Change, all_changes, changes_in

DATASETS, SECTION, MAX_BYTES, WIDTH = "datasets", "settings", 2**16, 100
QUOTES = "\"'\u201c\u201d\u2018\u2019"


class Saved(Struct, frozen=True):
    settings: Settings = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)  # the classes whose loaders are changed; empty for all

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, text: str) -> "Saved":
        return msgspec.json.decode(text, type=cls)


def file_text(tuning: Tuning) -> str:
    lines = _comment(f"From `scaleguard tune`. {tuning.verdict}")
    lines += _comment("Use it with: scaleguard run --apply FILE -- COMMAND")
    for (name, value), edit in zip(tuning.settings.items(), tuning.edits, strict=True):
        where = f", at {edit.place}" * bool(edit.place)
        lines += ["", *_comment(f"In the script{where}: {edit.text}")]
        lines += _comment("This changes the numbers. " * edit.changes_numbers + edit.note)
        lines.append(f"{name} = {value_text(value)}")
    if tuning.datasets and any(change.place == LOADER for change in changes_in(tuning.settings)):
        lines += ["", *_comment("Only the loaders of these classes of data set were tried, and are changed.")]
        lines.append(f'{DATASETS} = "{printable(", ".join(tuning.datasets))}"')
    return "\n".join([*lines, ""])


def read_settings(path: Path) -> Saved:
    settings: Settings = {}
    datasets: list[str] = []
    for name, text in _entries(path).items():
        if name == DATASETS:
            datasets = list(filter(None, (one.strip(f" []{QUOTES}") for one in text.split(","))))
        elif (value := _value(path, change := _change(path, name), text)) != change.leaves_alone:
            settings[name] = value
    return Saved(settings, datasets)


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), WIDTH, break_long_words=False)]


def _entries(path: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.optionxform = lambda name: name.strip(QUOTES).lower().replace("-", "_")  # type: ignore[method-assign,assignment]
    text = read_text(path, MAX_BYTES, f"a file of settings has at most {MAX_BYTES:,}")
    # An indented line would otherwise continue the value above it.
    lines = [line.partition("#")[0].strip() for line in text.splitlines()]
    try:
        parser.read_file([f"[{SECTION}]", *lines])
    except configparser.DuplicateOptionError as error:
        raise ScaleGuardError(f"{path} sets {error.option} twice: remove one of the lines") from None
    except configparser.ParsingError as error:
        raise ScaleGuardError(f"{path}, line {error.errors[0][0] - 1}: expected `name = value`") from None
    except configparser.DuplicateSectionError:
        raise _no_sections(path) from None
    if parser.sections() != [SECTION]:
        raise _no_sections(path)
    return dict(parser[SECTION])


def _no_sections(path: Path) -> ScaleGuardError:
    return ScaleGuardError(f"{path} has a [section], but may only have lines of `name = value`")


def _change(path: Path, name: str) -> Change:
    if change := all_changes().get(name):
        return change
    known = [*all_changes(), DATASETS]
    close = difflib.get_close_matches(name, known, 1)
    advice = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(known)}."
    raise ScaleGuardError(f"{path}: there is no setting {name!r}. {advice}")


def _value(path: Path, change: Change, text: str) -> Value:
    word = text.rstrip(",").strip(QUOTES).strip().lower()
    if change.kind is bool:
        if word not in configparser.ConfigParser.BOOLEAN_STATES:
            raise ScaleGuardError(f"{path}: {change.name} must be true or false, not {text!r}")
        return configparser.ConfigParser.BOOLEAN_STATES[word]
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    low, high = change.limits
    if not low <= number <= high or not (number.is_integer() or change.kind is float):
        kind = "whole number" if change.kind is int else "number"
        raise ScaleGuardError(f"{path}: {change.name} must be a {kind} from {low} to {high}, not {text!r}")
    return int(number) if number.is_integer() else number
