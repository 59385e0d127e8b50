"""Prints docs/reference/api.md from the docstrings and fields' comments: python -m tests.api_reference

It reads the source without importing it, so it needs no trainer.
"""

import ast
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
OPENING = """# API reference

`make docs` generates this page from the docstrings. It lists the names in `scaleguard.__all__` and in each
integration's `__all__`. Other names are private and may change. `Run` has further members, which serve the
built-in rules. [Formats](formats.md#json-output) describes what `compare_runs`, `forecast_scaling` and
`probe_links` return."""
# Most of a `Run` serves the built-in rules. These are its members for a rule or a sink of one's own.
OF_A_RUN = {
    *("steps", "trainer_step", "world_size", "warmed_up", "hosts", "facts", "counters", "series", "column"),
    *("step_ms", "phases_ms", "samples_per_s", "tokens_per_s", "efficiency", "work", "gradient_bytes"),
    *("bandwidth_bits_per_s", "communication_gap"),
}
TRAINERS_HOOKS = re.compile(r"on_\w+|setup|teardown")
# These are not exported, but users get them from what is.
GUARD = ROOT / "integrations/guard.py", "Guard"
REACHED_THROUGH = {
    "watch": ["Watch"],
    "Finding": ["Code"],
    "Goodput": ["AttemptReport", "CheckpointAdvice"],
    "Report": ["FunctionTime", "GroupReport", "Work"],
}
MAX_WIDTH = 100

Definition = ast.ClassDef | ast.FunctionDef


def exported() -> Iterator[tuple[str, Path, str]]:
    """Yields the module, the defining file and the name of everything public."""
    for package in [ROOT / "scaleguard/__init__.py", *sorted(ROOT.glob("integrations/*/__init__.py"))]:
        tree = ast.parse(package.read_text())
        module = (
            "scaleguard"
            if package.parent.name == "scaleguard"
            else f"scaleguard.integrations.{package.parent.name}"
        )
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        homes = {alias.name: node.module for node in imports for alias in node.names}
        [names] = [node.value for node in tree.body if ast.unparse(node).startswith("__all__")]
        for name in ast.literal_eval(names):
            folder = ROOT if homes[name].startswith("integrations.") else package.parent
            yield module, folder / f"{homes[name].replace('.', '/')}.py", name


def definition(path: Path, name: str) -> Definition:
    return next(node for node in ast.parse(path.read_text()).body if getattr(node, "name", "") == name)


def table(heads: str, rows: list[list[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    lines = [heads, " | ".join(["---"] * len(rows[0])), *map(" | ".join, cells)]
    return "\n".join(f"| {line} |" for line in lines)


def prose(node: Definition) -> Iterator[str]:
    """The paragraphs of a docstring, with its examples fenced and its arguments as a table."""
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        if paragraph.startswith("Args:"):
            arguments = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", paragraph, re.MULTILINE)
            yield table("Argument | Meaning", [[f"`{name}`", text] for name, text in arguments])
        elif paragraph.startswith(("    ", ">>>")):
            yield f"```py\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield re.sub(r"(\w+_<\w+>)", r"`\1`", paragraph)


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = re.sub(r"^self(, )?|'", "", ast.unparse(function.args))
    # The commas inside brackets belong to an annotation.
    parts = [re.sub(r"(: [^=]*)=", r"\1 = ", part) for part in re.split(r", (?=\*|\w+:)", arguments)]
    returns = "" if function.name == "__init__" else " -> " + ast.unparse(function.returns).strip("'")
    text = f"{name}({', '.join(parts)}){returns}"
    if len(text) > MAX_WIDTH:
        text = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){returns}"])
    return f"```py\n{text}\n```"


def comment(path: Path, field: ast.AnnAssign) -> str:
    """The comment above a field, and the one at the end of its line."""
    lines = [line.strip() for line in path.read_text().splitlines()]
    above = [*itertools.takewhile(lambda line: line.startswith("#"), reversed(lines[: field.lineno - 1]))]
    return " ".join(line.partition("# ")[2] for line in [*reversed(above), lines[field.lineno - 1]])


def members(path: Path, kind: ast.ClassDef) -> Iterator[str]:
    attributes, methods = [], []
    for node in kind.body:
        name = node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        if (
            name.startswith("_")
            or TRAINERS_HOOKS.fullmatch(name)
            or (kind.name == "Run" and name not in OF_A_RUN)
        ):
            continue
        if isinstance(node, ast.AnnAssign):
            attributes.append((name, node.annotation, comment(path, node)))
        elif any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
            attributes.append((name, node.returns, ast.get_docstring(node) or ""))
        elif "Sink" not in map(
            ast.unparse, kind.bases
        ):  # `Sink` describes the methods that its subclasses fill in.
            methods += [signature(f"{kind.name}.{name}", node), *prose(node)]
    if attributes:
        rows = [
            [f"`{name}`", f"`{ast.unparse(annotation)}`", text[:1].upper() + text[1:]]
            for name, annotation, text in attributes
        ]
        yield table("Attribute | Type | Meaning", rows)
    yield from methods


def entry(path: Path, name: str) -> Iterator[str]:
    node = definition(path, name)
    if isinstance(node, ast.FunctionDef):
        yield from (signature(name, node), *prose(node))
        return
    constructors = [member for member in node.body if getattr(member, "name", "") == "__init__"]
    yield from (signature(name, constructor) for constructor in constructors)
    yield from prose(node)
    if "Guard" in map(ast.unparse, node.bases):
        yield "It has [the options and `.report`](#the-options-and-report)."
    for constructor in constructors:
        yield from prose(constructor)
    yield from members(path, node)


def api_reference() -> str:
    parts = [OPENING]
    for module, path, name in sorted(
        exported(), key=lambda each: (each[0] == "scaleguard", each[2][0].isupper())
    ):
        parts += [f"## `{module}.{name}`", *entry(path, name)]
        for other in REACHED_THROUGH.get(name, []):
            parts += [f"### `{other}`", *entry(path, other)]
    parts += [
        "## The options and `.report`",
        "The callbacks, the handler and `watch` get these from one base.",
        *entry(*GUARD),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(api_reference(), end="")
