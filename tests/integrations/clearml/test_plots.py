"""Our plots, as ClearML's web app orders, sizes and compares them."""

import msgspec
import pytest

from scaleguard.integrations.clearml.plots import TITLES, plots
from tests.support import clearml_web as web
from tests.support.browser import chromium
from tests.support.simulated import Job
from tests.support.updates import hung, updates, with_everything


def shown(update):
    events = [
        {
            "type": "plot",
            "metric": TITLES[key],
            "variant": "",
            "iter": 0,
            "plot_str": msgspec.json.encode(plot),
        }
        for key, plot in plots(update)
    ]
    return {title.split()[-1]: plot for title, plot in web.task_plots(events[::-1]).items()}


def last(job):
    return list(updates(job, None, every=1000))[-1]


@pytest.fixture(scope="module")
def everything():
    return shown(with_everything())


def test_the_verdict_comes_first_and_no_plot_stretches_the_others(everything):
    many = shown(last(Job(64, 24, ranks_per_host=2).add("data", 30, ranks=[7])))
    for task in (everything, many):
        assert next(iter(task)) == "verdict"
        assert "straggler on rank" in task["verdict"]["data"][0]["header"]["values"][1]
        assert {plot["layout"]["height"] for plot in task.values()} == {web.DEFAULT_HEIGHT_PX}
    assert {"functions", "connections", "memory", "wall-time", "lines"} <= set(everything)
    assert "`" not in str(everything)


def test_a_hangs_verdict_has_the_users_line_and_the_stacks_follow():
    task = shown(last(hung()))
    assert list(task)[:3] == ["verdict", "findings", "stacks"]
    assert task["verdict"]["data"][0]["cells"]["values"][1][1].endswith(
        "/masking.py:9 in __getitem__, on rank 1"
    )
    assert task["stacks"]["data"][0]["cells"]["values"][1][-1] == "&gt; train.py:3 in &lt;module&gt;"


def test_the_comparison_page_puts_nothing_of_one_task_on_another(everything):
    charts = web.compared({"sick": everything, "well": shown(last(Job(6, comm_ms=4)))})
    merged = {
        name: chart
        for name, chart in charts.items()
        if {t.get("name") for t in chart["data"]} >= {"sick", "well"}
    }
    assert {("phases", "forward"), ("progress", ""), ("scaling", "")} <= set(merged)
    for chart in merged.values():
        assert not chart["layout"].get("shapes") and not chart["layout"].get("annotations")
        assert not {"ticktext", "range"} & {*chart["layout"]["xaxis"], *chart["layout"]["yaxis"]}
    with chromium() as browser:
        page = browser.new_page()
        web.draw(page, {name: merged[name] for name in (("phases", "wait"), ("progress", ""))})
        labels = page.locator("#chart-0 .ytick text").all_text_contents()
        assert "rank 5 (node5)" in labels and "rank 1 (node1)" in labels
        for chart in ("#chart-0", "#chart-1"):
            assert page.locator(f"{chart} .legendtext").all_text_contents() == ["sick", "well"]
        # The hatching of wait is in each task's colour, as the legend says.
        hatching = page.locator("#chart-0 pattern path").evaluate_all(
            "all => all.map((p) => p.getAttribute('stroke'))"
        )
        assert len(set(hatching)) == 2
