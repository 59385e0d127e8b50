// The `scaleguard` tab: a run selector above the same view as the HTML page, refreshed while a run is live.

import { drawPlots, followWidth, setTheme } from "./page.js";
import { update, updateText } from "./update.js";

const POLL_MS = 2000;
// TensorBoard keeps its settings after the tab's name in the URL's fragment, and leaves unknown ones alone.
const RUN_KEY = "scaleguardRun";

function runInUrl() {
  return new URLSearchParams(window.parent.location.hash.slice(1)).get(RUN_KEY) ?? "";
}

function urlOf(run) {
  const url = new URL(window.parent.location.href);
  const others = url.hash.slice(1).split("&").filter((part) => part.includes("=") && !part.startsWith(`${RUN_KEY}=`));
  url.hash = ["scaleguard", ...others, `${RUN_KEY}=${encodeURIComponent(run)}`].join("&");
  return url.href;
}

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

// `html` comes from the server with every name escaped.
async function show(main, html, sameRun) {
  const plots = [...main.querySelectorAll(".plot")];
  if (!sameRun) main.replaceChildren();
  update(main, Object.assign(document.createElement("main"), { innerHTML: html }));
  plots.filter((plot) => !plot.isConnected).forEach((plot) => Plotly.purge(plot));
  await drawPlots();
}

export async function render() {
  await Promise.all([load("link", { rel: "stylesheet", href: "page.css" }), load("script", { src: "plotly.js" })]);
  followTheme();
  const nav = add(document.body, "nav");
  const select = add(add(nav, "label", { textContent: "Run " }), "select");
  const link = add(nav, "a", { textContent: "Link to this run", target: "_top", hidden: true });
  const liveness = add(nav, "p", { id: "liveness" });
  liveness.append("");
  const status = add(nav, "p", { role: "status" });
  const main = add(document.body, "main");
  followWidth(main);
  let chosen = runInUrl(); // until the reader picks a run, the newest
  let shown = {};

  async function refresh() {
    const asked = chosen;
    let state;
    try {
      state = await (await fetch(`state?run=${encodeURIComponent(asked)}`)).json();
    } catch {
      status.textContent = "TensorBoard is not answering.";
      liveness.firstChild.data = "";
      return;
    }
    if (asked !== chosen) return;
    const missing = asked && asked !== state.run ? `There is no run ${asked} here yet, so this is the newest. ` : "";
    status.textContent = state.run === null ? "No ScaleGuard run under this folder yet." : missing + (state.error ?? "");
    updateText(liveness.firstChild, state.liveness?.text ?? "");
    liveness.className = state.liveness?.tone ?? "";
    Object.assign(link, { href: urlOf(state.run), hidden: state.run === null });
    if (JSON.stringify(state.labels) !== JSON.stringify(shown.labels)) {
      select.replaceChildren(...state.runs.map((name, at) => new Option(state.labels[at], name)));
    }
    select.value = state.run;
    const before = shown;
    shown = state;
    if (state.html !== before.html) await show(main, state.html ?? "", state.run === before.run);
  }

  select.addEventListener("change", () => {
    chosen = select.value;
    window.parent.history.replaceState(window.parent.history.state, "", urlOf(chosen));
    refresh();
  });
  window.parent.addEventListener("hashchange", () => {
    chosen = runInUrl() || chosen;
    refresh();
  });
  for (;;) {
    // TensorBoard keeps the frame while another tab is in front, with no size.
    if (!document.hidden && document.documentElement.offsetWidth) await refresh().catch(console.error);
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}
