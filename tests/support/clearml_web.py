"""What ClearML's web app (2.5) does with the plots that it is given, as read in its source."""

import copy
import html
import json

from scaleguard.present.page import plotly_script

DEFAULT_HEIGHT_PX = 450
# Traces of these types are drawn with those of other tasks. Any other gets a chart for each task.
MERGED_TYPES = ("scatter", "bar")
THEMES = {"light": ("#ffffff", "#333333"), "dark": ("#0f141a", "#e0e2ec")}

DRAW = """async ([charts, page, text]) => {
    Object.assign(document.body.style, { background: page, color: text });
    for (const [index, { data, layout }] of charts.entries()) {
        for (const trace of data.filter((one) => one.type === "table")) {
            for (const part of [trace.header, trace.cells]) {
                Object.assign(part, { height: 30, font: { color: text, size: 12 }, fill: { color: page } });
            }
            layout.margin = { l: 24, t: 62, r: 24, b: 0 };
        }
        const theme = { paper_bgcolor: page, font: { color: text } };
        await Plotly.newPlot(`chart-${index}`, data, { ...theme, ...layout, title: "", showlegend: true });
    }
}"""


def task_plots(events):
    """By title, the figures of a task's Plots, in the order and with the height that they are shown in."""
    kept = {(e["metric"], e["variant"], e["iter"]): e["plot_str"] for e in events if e["type"] == "plot"}
    order = sorted(kept, key=lambda key: (key[0].replace(":", "~").lower(), key[2]))
    plots = {key[0]: json.loads(kept[key]) for key in order}
    height = max((plot["layout"].get("height", 0) for plot in plots.values()), default=0)
    for plot in plots.values():
        plot["layout"]["height"] = height or DEFAULT_HEIGHT_PX
    return plots


def compared(plots_by_task):
    """The charts of the comparison page, by title and part. Each has the layout of the first task in it."""
    charts = {}
    for number, (task, plots) in enumerate(copy.deepcopy(plots_by_task).items()):
        for title, plot in plots.items():
            whole = "xaxis" in plot["layout"] and "xaxis2" in plot["layout"]
            for trace in plot["data"]:
                part = task if trace["type"] not in MERGED_TYPES else "" if whole else trace["name"]
                chart = charts.setdefault((title, part), {"data": [], "layout": dict(plot["layout"])})
                if trace["type"] in MERGED_TYPES:
                    first = all(other["name"] != task for other in chart["data"])
                    trace |= {"name": task, "showlegend": first}
                    colour = ("#d95f02", "#1b9e77", "#7570b3")[number % 3]
                    trace.setdefault("line", {})["color"] = trace.setdefault("marker", {})["color"] = colour
                    trace["marker"].setdefault("line", {})["color"] = colour
                    chart["layout"]["barmode"] = "group"
                chart["data"].append(trace)
    return charts


def draw(page, charts, theme="light", script=None):
    """Draws `charts`, two in a row or one table. The chart at each index gets the id chart-INDEX."""
    boxes = "".join(
        f'<div style="min-width:0;grid-column:span {1 + (chart["data"][0]["type"] == "table")}">'
        f"<b>{html.escape(str(name))}: {html.escape(chart['layout']['title'])}</b>"
        f'<div id="chart-{index}"></div></div>'
        for index, (name, chart) in enumerate(charts.items())
    )
    page.set_content(f'<body style="display:grid;grid-template-columns:1fr 1fr;font:13px sans-serif">{boxes}')
    page.add_script_tag(path=script or plotly_script())
    page.evaluate(DRAW, [list(charts.values()), *THEMES[theme]])
