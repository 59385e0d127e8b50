"""Says what to write in the script for a setting, and where."""

import ast
import contextlib
import os
import re
from pathlib import Path

from ..records.tuning import Edit, Settings, Value, settings_text
from .change import Change, Seen, all_changes

TRAINERS = re.compile(r"\b(?:Trainer|TrainingArguments|Accelerator|Fabric)\b")


def edits_for(settings: Settings, seen: Seen) -> list[Edit]:
    return [_edit(all_changes()[name], value, seen) for name, value in settings.items()]


def _edit(change: Change, value: Value, seen: Seen) -> Edit:
    text = change.line(seen.run, value)
    return Edit(
        change=settings_text({change.name: value}),
        text=text,
        place=_place(*made, text) if (made := seen.first.places.get(change.place)) else "",
        note=change.note,
        changes_numbers=change.changes_numbers,
    )


def _place(file: str, line: int, text: str) -> str:
    """The "file:line" to edit.

    If `text` names a trainer's class that the file calls once, it is that line, since the trainer makes the
    object long after it was given the option.
    """
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        calls = [node for node in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(node, ast.Call)]
        trainers = tuple(TRAINERS.findall(text))
        named = {call.lineno for call in calls if ast.unparse(call.func).endswith(trainers)}
        if len(named) == 1:
            line = named.pop()
    shown = os.path.relpath(file)
    return f"{file if shown.startswith(os.pardir) else shown}:{line}"
