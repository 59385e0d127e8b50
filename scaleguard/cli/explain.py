"""`scaleguard explain`."""

import sys
import textwrap

import click


@click.command()
@click.argument("rule", required=False)
def explain(rule: str | None) -> None:
    """Print a rule's page: what it detects, why it matters, the fix, and known false alarms.

    Without RULE, it lists all rules.
    """
    from ..diagnose.catalogue import built_in_rules, sections
    from ..present.console import Console

    console = Console(sys.stdout)
    if rule is not None:
        page = sections(rule)
        console.say(rule, "bold")
        for title, text in page.items():
            console.say(f"\n{title}", "bold")
            console.say(text.replace("`", ""), indent=2)
        return
    margin = max(map(len, built_in_rules())) + 2
    for name, known in built_in_rules().items():
        summary = known.detects.split(". ")[0].replace("`", "").rstrip(".") + "."
        click.echo(textwrap.fill(name.ljust(margin) + summary, console.width, subsequent_indent=" " * margin))
