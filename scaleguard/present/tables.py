"""The tables of a run: phases by rank, functions, hosts and devices, and settings."""

from collections.abc import Sequence

from msgspec import Struct, field

from ..analyse.run import Run
from ..records import wording
from ..records.phases import PHASES
from ..records.report import FunctionTime, Report
from ..scaling.differences import HOSTS, settings
from .figures.functions import largest_functions
from .groups import RankGroup, blamed
from .mesh import ROLE_COLUMNS, ROLES_TITLE, role_rows

MAX_HOST_ROWS = MAX_FUNCTION_ROWS = 24


class Table(Struct, frozen=True, kw_only=True):
    key: str
    title: str
    header: list[str]
    rows: list[list[str]]
    numbers_from: int | None = None  # this column and those after it hold figures
    marked: list[int] = field(default_factory=list)  # the rows of culprits
    guilty: list[tuple[int, int]] = field(default_factory=list)  # the row and column of each blamed phase


def ranks_table(report: Report, groups: Sequence[RankGroup]) -> Table:
    """The table of phase times by rank, without the phases that never occurred."""
    shown_anyway = {"comm", "wait", *report.unmeasured}
    phases = [p for p in PHASES if p in shown_anyway or any(group.phases_ms[p] for group in groups)]
    return Table(
        key="ranks",
        title="Milliseconds a step, by rank",
        header=["rank", "host", *phases],
        rows=[
            [wording.listed(wording.spans(group.ranks)), group.host]
            + [phase_cell(group.phases_ms[phase]) for phase in phases]
            for group in groups
        ],
        numbers_from=2,
        marked=[row for row, group in enumerate(groups) if group.culprit],
        guilty=sorted((row, column + 2) for row, column in guilty_cells(report, groups, phases)),
    )


def guilty_cells(report: Report, groups: Sequence[RankGroup], phases: Sequence[str]) -> set[tuple[int, int]]:
    """The index of the group and of the phase, wherever a warning blames a rank."""
    culprits = {(rank, f.phase) for f in report.findings if f.severity != "info" for rank in f.ranks}
    return {
        (row, column)
        for row, group in enumerate(groups)
        for column, phase in enumerate(phases)
        if any((rank, phase) in culprits for rank in group.ranks)
    }


def phase_cell(ms: float | None, is_guilty: bool = False) -> str:
    return "-" if ms is None else f"{'*' * is_guilty}{ms:,.1f}"


def function_sides(report: Report, shown: Sequence[FunctionTime]) -> list[str]:
    """The headings of the time columns: one for the culprits or all ranks, and one for any peers."""
    own = wording.ranks(report.function_ranks) if report.function_ranks else "all ranks"
    return [own, *["peers"] * any(one.peers_ms is not None for one in shown)]


def roles_table(report: Report) -> Table:
    header = ["role", *ROLE_COLUMNS]
    return Table(key="roles", title=ROLES_TITLE, header=header, rows=role_rows(report), numbers_from=1)


def functions_table(report: Report) -> Table:
    shown = largest_functions(report, MAX_FUNCTION_ROWS)
    sides = function_sides(report, shown)
    return Table(
        key="lines",
        title="Milliseconds a step, by function",
        header=["function", "phase", "line", *sides],
        rows=[
            [one.function, one.phase, f"{one.file}:{one.line}"]
            + ["-" if ms is None else f"{ms:,.1f}" for ms in (one.ms, one.peers_ms)[: len(sides)]]
            for one in shown
        ],
        numbers_from=3,
    )


def hosts_table(run: Run, report: Report) -> Table:
    """Lists each host. Of many hosts, it lists the culprits' and groups the others by kind of machine."""
    culprits = {run.facts(rank).host for rank in blamed(report)}
    fits = len(run.hosts) <= MAX_HOST_ROWS
    apart = set(run.hosts if fits else [host for host in run.hosts if host in culprits][: MAX_HOST_ROWS // 2])
    kinds: dict[tuple[object, ...], list[str]] = {}
    for host, ranks in run.hosts.items():
        facts = run.facts(ranks[0])
        machine = facts.machine
        kind = (
            facts.device.name,
            machine.cpu_model,
            machine.host_cores,
            machine.quota_cores,
            machine.threads,
        )
        kinds.setdefault((host,) if host in apart else (host in culprits, *kind), []).append(host)
    parts = sorted(kinds.values(), key=lambda hosts: not fits and hosts[0] not in culprits)
    rows = [_host_row(run, hosts) for hosts in parts[:MAX_HOST_ROWS]]
    if rest := sum(map(len, parts[MAX_HOST_ROWS:])):
        rows.append([wording.count(rest, "more host"), *[""] * 5])
    header = ["host", "ranks", "device", "processor", "threads a rank", "network"]
    known = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return Table(
        key="hosts",
        title="Hosts and devices",
        header=[header[column] for column in known],
        rows=[[row[column] for column in known] for row in rows],
        marked=[row for row, hosts in enumerate(parts[:MAX_HOST_ROWS]) if hosts[0] in culprits],
    )


def _host_row(run: Run, hosts: list[str]) -> list[str]:
    ranks = [rank for host in hosts for rank in run.hosts[host]]
    facts = run.facts(ranks[0])
    machine = facts.machine
    name = wording.listed(hosts) if len(hosts) > 1 or not facts.node else f"{facts.host} on {facts.node}"
    devices = (run.facts(rank).device for rank in run.hosts[hosts[0]])
    processor = [
        machine.cpu_model,
        machine.host_cores and wording.count(machine.host_cores, "core"),
        machine.quota_cores and f"limited to {machine.quota_cores:g}",
    ]
    links = [
        f"{link.name} ({wording.rate(link.rated_bits_per_s)})"
        if link.physical and link.rated_bits_per_s
        else link.name
        for link in machine.interfaces
    ]
    return [
        name,
        wording.listed(wording.spans(ranks)),
        wording.listed(dict.fromkeys(device.name or device.kind for device in devices)),
        ", ".join(part for part in processor if part),
        str(machine.threads),
        wording.listed([*links, *machine.rdma_devices]),
    ]


def settings_table(run: Run) -> Table:
    known = {"started": run.meta.started, "clock": run.facts().clock}
    if run.work.batch_size:
        known["batch size a rank"] = f"{run.work.batch_size:,.6g}"
    rows = [[name, value] for name, value in (known | settings(run.meta)).items() if value and name != HOSTS]
    return Table(key="settings", title="Settings", header=["setting", "value"], rows=rows)
