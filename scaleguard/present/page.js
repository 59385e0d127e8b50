// Draws the figures of a view, for the HTML page and for the TensorBoard tab.

const CONFIG = {
  displaylogo: false,
  // plotly's own bar may offer to upload the chart, so the buttons are listed rather than removed.
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};

// A plot that is narrower than this is laid out for a phone.
const NARROW_PX = 560;
const NARROW_LABEL_LENGTH = 15;
const NARROW_LINE_PX = 14;
const LEGEND_ROW_PX = 20;

const isNarrow = (element) => element.clientWidth < NARROW_PX;

export function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
}

// Breaks a label into short lines, between words where it can. Tags take no room, and an entity is one letter.
function wrapped(label) {
  const lines = [[]];
  const length = (line) => line.filter((piece) => piece[0] !== "<").length;
  for (const piece of label.match(/<[^>]*>|&[^;]+;|./gsu) ?? []) {
    const line = lines.at(-1);
    line.push(piece);
    if (length(line) <= NARROW_LABEL_LENGTH) continue;
    const gap = line.includes(" ") ? line.lastIndexOf(" ") : line.slice(0, -1).findLastIndex((one) => "._-…".includes(one));
    lines.push(line.splice(gap + 1 || -1));
  }
  return lines.map((line) => line.join("").trim());
}

function layOutNarrow(data, layout) {
  layout.font.size = 11;
  layout.dragmode = false; // A finger on a plot must scroll the page.
  if (layout.yaxis?.ticktext) {
    const labels = layout.yaxis.ticktext.map(wrapped);
    layout.yaxis.ticktext = labels.map((lines) => lines.join("<br>"));
    const rowPx = NARROW_LINE_PX * Math.max(...labels.map((lines) => lines.length)) + 6;
    layout.height = Math.max(layout.height, 100 + rowPx * labels.length);
  }
  if (layout.xaxis?.ticktext) {
    // Of the link matrix. Its cells have no room for their figures, which still show on a tap.
    layout.xaxis.tickangle = 90;
    layout.annotations = [];
    layout.height += 100;
  }
  for (const name of ["xaxis", "xaxis2"]) if (layout[name]?.nticks) layout[name].nticks = Math.min(layout[name].nticks, 4);
  for (const { colorbar } of data.filter((trace) => trace.colorbar)) {
    Object.assign(colorbar, { orientation: "h", y: 1, title: { ...colorbar.title, side: "top" } });
    layout.height += 70;
  }
  const entries = data.filter((trace) => trace.name && trace.showlegend !== false).length;
  if (layout.showlegend !== false && entries > 1) {
    Object.assign(layout.legend, { xref: "container", x: 0, yref: "container", y: 1, yanchor: "top" });
    layout.height += LEGEND_ROW_PX * Math.floor(entries / 2);
  }
}

// Older versions of plotly.js let a legend at the top of the figure reach into the plot.
async function makeRoomForLegend(plot) {
  const [legend, area] = [".legend", ".nsewdrag"].map((part) => plot.querySelector(part)?.getBoundingClientRect());
  if (!legend || legend.bottom <= area.top) return;
  const height = plot.layout.height + legend.bottom - area.top;
  plot.style.height = `${height}px`;
  await Plotly.relayout(plot, { height, "margin.t": legend.height + 8 });
}

// Of two points' labels that would overlap, the later one stays. Hovering still shows every point's figures.
function hideOverprinted(plot) {
  const kept = [];
  for (const label of [...plot.querySelectorAll(".textpoint")].reverse()) {
    label.style.display = "";
    const box = label.getBoundingClientRect();
    const overlaps = (other) => box.left < other.right && other.left < box.right && box.top < other.bottom && other.top < box.bottom;
    if (kept.some(overlaps)) label.style.display = "none";
    else kept.push(box);
  }
}

let drawsUnderWay = 0;

export async function drawPlots() {
  drawsUnderWay++;
  delete document.body.dataset.drawn;
  const page = getComputedStyle(document.body);
  const colour = (name) => page.getPropertyValue(name).trim();
  for (const plot of document.querySelectorAll("div.plot")) {
    const { data, layout } = JSON.parse(plot.dataset.plot);
    layout.font = { color: page.color, family: page.fontFamily, size: 12 };
    const narrow = isNarrow(plot);
    if (narrow) layOutNarrow(data, layout);
    plot.style.height = `${layout.height}px`;
    layout.width = plot.clientWidth || undefined;
    for (const bar of data.filter((trace) => trace.textfont)) bar.textfont.color ??= page.color;
    for (const line of data.filter((trace) => trace.type === "scatter" && trace.textfont)) {
      line.textfont.shadow = Array(4).fill(`0 0 3px ${colour("--page")}`).join(); // to read over the line
    }
    layout.hoverlabel = { bgcolor: colour("--page"), font: { color: page.color } };
    layout.modebar = { bgcolor: "rgba(0,0,0,0)", color: colour("--muted"), activecolor: page.color };
    layout.uirevision = true; // keeps the reader's zoom while a live run redraws
    // Older versions of plotly.js keep the margins of the other layout when they only update a plot.
    if (plot.layout && plot.layout.width !== layout.width) Plotly.purge(plot);
    await Plotly.react(plot, data, layout, { ...CONFIG, displayModeBar: narrow ? false : "hover" });
    if (narrow) await makeRoomForLegend(plot);
    hideOverprinted(plot);
    plot.removeAllListeners("plotly_relayout");
    plot.on("plotly_relayout", () => hideOverprinted(plot));
  }
  if (!--drawsUnderWay) document.body.dataset.drawn = "yes";
}

// Draws the plots again whenever `element` gets another width, as when a phone is turned.
export function followWidth(element) {
  let drawnPx = element.clientWidth;
  new ResizeObserver(() => {
    if (!element.clientWidth || element.clientWidth === drawnPx) return;
    drawnPx = element.clientWidth;
    requestAnimationFrame(drawPlots);
  }).observe(element);
}

export function showPage() {
  const dark = matchMedia("screen and (prefers-color-scheme: dark)");
  const show = () => {
    setTheme(dark.matches);
    drawPlots();
  };
  dark.addEventListener("change", show);
  show();
  followWidth(document.querySelector("main"));
}
