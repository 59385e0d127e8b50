"""`scaleguard explain`."""

import sys
from typing import Annotated

import typer


def explain(
    rule: Annotated[str | None, typer.Argument(help="A rule's name; none lists them all.")] = None,
) -> None:
    """Print a rule's page: what it detects, why it matters, the fix, and known false alarms."""
    from rich.markdown import Markdown
    from rich.table import Table

    from ..diagnose.catalogue import built_in_rules, page
    from ..present.terminal import open_console

    console = open_console(sys.stdout)
    if rule is not None:
        console.print(Markdown(page(rule)))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for name, known in built_in_rules().items():
        table.add_row(name, known.detects.split(". ")[0].replace("`", "").rstrip(".") + ".")
    console.print(table)
