// Draws the figures of a view, for the HTML page and for the TensorBoard tab.

const CONFIG = {
  responsive: true,
  displaylogo: false,
  // plotly's own bar may offer to upload the chart, so the buttons are listed rather than removed.
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};

export function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
}

export async function drawPlots() {
  const page = getComputedStyle(document.body);
  const colour = (name) => page.getPropertyValue(name).trim();
  for (const plot of document.querySelectorAll("div.plot")) {
    const { data, layout } = JSON.parse(plot.dataset.plot);
    plot.style.height = `${layout.height}px`;
    layout.font = { color: page.color, family: page.fontFamily, size: 12 };
    for (const bar of data.filter((trace) => trace.textfont)) bar.textfont.color ??= page.color;
    layout.hoverlabel = { bgcolor: colour("--page"), font: { color: page.color } };
    layout.modebar = { bgcolor: "rgba(0,0,0,0)", color: colour("--muted"), activecolor: page.color };
    layout.uirevision = true; // keeps the reader's zoom while a live run redraws
    await Plotly.react(plot, data, layout, CONFIG);
  }
  document.body.dataset.drawn = "yes";
}

export function showPage() {
  const dark = matchMedia("screen and (prefers-color-scheme: dark)");
  const show = () => {
    setTheme(dark.matches);
    drawPlots();
  };
  dark.addEventListener("change", show);
  show();
}
