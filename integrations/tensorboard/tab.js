// The `scaleguard` tab: a run selector above the same view as the HTML page, refreshed while a run is live.

import { drawPlots, setTheme } from "./page.js";

const POLL_MS = 2000;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function load(tag, properties) {
  return new Promise((onload, onerror) => add(document.head, tag, { ...properties, onload, onerror }));
}

function followTheme() {
  const host = window.parent.document.body;
  const apply = () => setTheme(host.classList.contains("dark-mode"));
  apply();
  new MutationObserver(() => (apply(), drawPlots())).observe(host, { attributeFilter: ["class"] });
}

// `html` comes from the server with every name escaped. Plots that stay are kept, and with them the zoom.
async function show(main, html, sameRun) {
  const old = new Map([...main.querySelectorAll(".plot")].map((plot) => [plot.id, plot]));
  const open = new Set([...main.querySelectorAll("details[open]")].map((details) => details.id));
  const scrolled = window.scrollY;
  main.innerHTML = html;
  for (const plot of sameRun ? main.querySelectorAll(".plot") : []) {
    const kept = old.get(plot.id);
    if (kept) {
      kept.dataset.plot = plot.dataset.plot;
      plot.replaceWith(kept);
      old.delete(plot.id);
    }
  }
  old.forEach((plot) => Plotly.purge(plot));
  main.querySelectorAll("details").forEach((details) => (details.open = sameRun && open.has(details.id)));
  window.scrollTo(0, scrolled);
  await drawPlots();
}

export async function render() {
  await Promise.all([load("link", { rel: "stylesheet", href: "page.css" }), load("script", { src: "plotly.js" })]);
  followTheme();
  const nav = add(document.body, "nav");
  const select = add(add(nav, "label", { textContent: "Run " }), "select");
  const status = add(nav, "p", { role: "status" });
  const main = add(document.body, "main");
  let chosen = ""; // until the reader picks a run, the newest
  let shown = {};

  async function refresh() {
    const asked = chosen;
    let state;
    try {
      state = await (await fetch(`state?run=${encodeURIComponent(asked)}`)).json();
    } catch {
      status.textContent = "TensorBoard is not answering.";
      return;
    }
    if (asked !== chosen) return;
    status.textContent = state.error ?? (state.run === null ? "No ScaleGuard run under this folder yet." : "");
    if (JSON.stringify(state.runs) !== JSON.stringify(shown.runs)) {
      select.replaceChildren(...state.runs.map((name) => new Option(name, name)));
    }
    select.value = state.run;
    const before = shown;
    shown = state;
    if (state.html !== before.html) await show(main, state.html ?? "", state.run === before.run);
  }

  select.addEventListener("change", () => {
    chosen = select.value;
    refresh();
  });
  for (;;) {
    // TensorBoard keeps the frame while another tab is in front, with no size.
    if (!document.hidden && document.documentElement.offsetWidth) await refresh().catch(console.error);
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}
