"""What the self-test hands back, and its table."""

from msgspec import Struct

from ..present.console import Console, TextTable


class Check(Struct, frozen=True):
    name: str
    setup: str
    expected: str
    found: str
    passed: bool


class SelfTest(Struct, frozen=True, kw_only=True):
    passed: bool
    seconds: float
    machine: dict[str, str]
    checks: list[Check]


def print_selftest(console: Console, result: SelfTest) -> None:
    failed = sum(not check.passed for check in result.checks)
    outcome = (
        f"{failed} of {len(result.checks)} checks failed"
        if failed
        else f"all {len(result.checks)} checks passed"
    )
    console.say(
        f"ScaleGuard self-test: {outcome}, in {result.seconds:.0f} s.", "critical" if failed else "healthy"
    )
    console.say(", ".join(f"{name} {value}" for name, value in result.machine.items()))
    table = TextTable("Checks", ["result", "check", "on", "expected", "found"])
    for check in result.checks:
        table.add_row(
            "ok" if check.passed else "FAILED", check.name, check.setup, check.expected, check.found
        )
    console.table(table)
