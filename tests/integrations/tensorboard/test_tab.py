"""The tab, in a real TensorBoard."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import zlib
from pathlib import Path

import pytest
from msgspec.structs import replace

from scaleguard import ScaleGuardError
from scaleguard.integrations.tensorboard import TensorBoardSink
from scaleguard.integrations.tensorboard.entries import Pulse
from scaleguard.integrations.tensorboard.liveness import liveness
from scaleguard.integrations.tensorboard.runs import RunList, read_view
from scaleguard.present.page import body
from scaleguard.storage.writer import RunWriter
from tests.analyse.test_mesh import laid_out
from tests.support.browser import MARKUP, WIDTHS, chromium, misfits, visit, wait_until_drawn
from tests.support.simulated import Job
from tests.support.updates import feed, hung, updates, with_everything

SAMPLE = Path(__file__).with_name("view-format-1.json")


def straggler():
    return Job(4, 60).add("backward", 40, ranks=[1]).facts([1], host=MARKUP)


@contextlib.contextmanager
def tensorboard(*arguments):
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--host=127.0.0.1",
        "--port=0",
        "--reload_interval=1",
    ]
    with subprocess.Popen([*command, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as server:
        try:
            said = []
            for line in server.stderr:
                if url := re.search(r"http://127.0.0.1:\d+/\S*", line):
                    break
                said.append(line)
            assert url, said
            yield url[0]
        finally:
            server.terminate()


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
        return json.load(answer)


def state(url, run="", runs=1):
    """Event files load in the background, so this waits for that many runs."""
    deadline = time.monotonic() + 30
    address = f"{url}data/plugin/scaleguard/state?run={urllib.parse.quote(run)}"
    while len((found := get(address))["runs"]) < runs and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


@pytest.mark.long
def test_the_tab_shows_the_culprit_and_follows_a_live_run(tmp_path):
    Job(2, 40).write(tmp_path, "20250101-healthy & well")
    Job(2, 40).set(state="running", heard_at=time.time() - 3 * 3600).write(tmp_path, "20250100-killed")
    sink = TensorBoardSink(tmp_path / "logs")
    sink.write(with_everything())
    sink.close()
    live = updates(straggler(), tmp_path, "20250102-live")
    next(live)
    with (
        chromium() as browser,
        tensorboard("--logdir", tmp_path, "--path_prefix=/proxied") as url,
        # TensorBoard's own page asks for web fonts.
        visit(browser, f"{url}#scaleguard", frame="name=scaleguard", color_scheme="dark") as seen,
    ):
        tab = seen.page.frame_locator("iframe[src*='name=scaleguard']")
        tab.locator("body[data-drawn]").wait_for()
        assert "straggler on rank 1" in tab.locator("h1").inner_text()
        assert tab.locator("#phases .ytick text").all_text_contents()[1] == f"▶ rank 1 ({MARKUP})"
        assert MARKUP in tab.locator("article").first.inner_text()
        assert tab.locator("html.dark").count() == 1
        assert tab.locator(".headlines li").nth(1).inner_text().split() == ["20", "steps"]
        assert tab.locator("#liveness").inner_text().startswith("Live. Last heard from")

        list(live)
        tab.locator(".headlines li", has_text="60 steps").wait_for()

        tab.locator("#liveness", has_text="Finished").wait_for()

        tab.locator("select").select_option("20250100-killed")
        tab.locator("#liveness.critical", has_text="last heard from 3.0 h ago").wait_for()
        tab.locator("select").select_option("20250101-healthy & well")
        tab.locator("#liveness", has_text="Finished").wait_for()
        tab.locator("#phases .ytick text", has_text="rank 1 (node1)").wait_for()
        assert tab.locator("nav a").get_attribute("href") == seen.page.url
        seen.page.reload()
        tab.locator("h1.healthy").wait_for()
        assert tab.locator("select").input_value() == "20250101-healthy & well"

        seen.page.goto(f"{url}#scaleguard&scaleguardRun=logs/scaleguard-20250101T000000Z")
        tab.locator("#wall-time .main-svg").first.wait_for()
        for width, theme in (
            ("desktop", "dark"),
            ("phone", "dark"),
            ("phone", "light"),
            ("desktop", "light"),
        ):
            seen.page.set_viewport_size(WIDTHS[width])
            seen.page.evaluate("dark => document.body.classList.toggle('dark-mode', dark)", theme == "dark")
            wait_until_drawn(tab, width, theme)
            assert misfits(tab) == []
            assert seen.page.evaluate("document.documentElement.scrollWidth") <= WIDTHS[width]["width"]
        assert (seen.errors, seen.outside) == ([], [])


SELECT = """(element, words) => {
    const node = [...element.childNodes].find((one) => one.data?.includes(words));
    const start = node.data.indexOf(words);
    getSelection().setBaseAndExtent(node, start, node, start + words.length);
}"""


@pytest.mark.long
def test_the_newest_run_is_a_renamed_hang_whose_time_grows_while_a_selection_stays(tmp_path):
    Job(2, 40).set(started="2026-01-01T00:00:00Z").write(tmp_path, "20260101-000000")
    laid_out(data=2, pipeline=2, tensor=2, steps=24).set(started="2025-06-01T00:00:00Z").write(
        tmp_path, "split"
    )
    job = hung(lasted_s=100).set(name=MARKUP, started="2026-02-01T00:00:00Z")
    with chromium() as browser, tensorboard("--logdir", tmp_path) as url:
        folder = job.set(heard_at=time.time()).write(tmp_path, "four-hosts")
        with visit(browser, f"{url}#scaleguard", frame="name=scaleguard") as seen:
            tab = seen.page.frame_locator("iframe[src*='name=scaleguard']")
            message = tab.locator("article p", has_text="is stuck in its own loader")
            message.wait_for()
            labels = tab.locator("option").all_text_contents()
            assert labels == [f"● live: {MARKUP} (four-hosts)", "20260101-000000", "split"]

            message.evaluate(SELECT, "Rank 1 (node1) is stuck")
            first_s = int(re.search(r"No progress for (\d+) s", message.inner_text())[1])
            message.filter(has_not_text=f"for {first_s} s").wait_for()
            assert int(re.search(r"No progress for (\d+) s", message.inner_text())[1]) > first_s >= 100
            # Another finding comes in, and the duration changes its unit.
            later = hung(lasted_s=7200).set(name=MARKUP, heard_at=time.time(), absent=(0,)).meta
            RunWriter(folder, 0).write_meta(replace(later, started=job.meta.started))
            message.filter(has_text="No progress for 2.0 h").wait_for()
            assert tab.locator("article").count() > 1
            assert message.evaluate("() => getSelection().toString()") == "Rank 1 (node1) is stuck"

            message.evaluate(SELECT, "progress for 2.0 h. Rank 1")
            RunWriter(folder, 0).write_meta(
                hung(lasted_s=5 * 86_400).set(heard_at=time.time(), started=job.meta.started).meta
            )
            message.filter(has_text="5.0 days").wait_for()
            assert message.evaluate("() => getSelection().toString()") == "progress for 5.0 days. Rank 1"

            tab.locator("select").select_option("split")
            tab.locator("#mesh .main-svg").first.wait_for()
            seen.page.set_viewport_size(WIDTHS["phone"])
            wait_until_drawn(tab, "phone", "light")
            assert (misfits(tab), seen.errors) == ([], [])


@pytest.mark.parametrize(
    ("stored", "silent_s", "pause_s", "shown"),
    [
        ("running", 100, 0, "live"),
        ("running", 130, 0, "silent"),
        ("running", 400, 300, "live"),
        ("running", -50, 0, "live"),
        ("failed", 5, 0, "failed"),
        ("finished", 1e6, 0, "finished"),
    ],
)
def test_a_run_is_live_until_it_has_been_silent_for_too_long(stored, silent_s, pause_s, shown):
    found = liveness(Pulse(state=stored, heard_at=86_400, pause_s=pause_s), 86_400 + silent_s)
    assert found["state"] == shown and "1970-01-02 00:00:00 UTC" in found["text"]


@pytest.mark.parametrize("loader", ["--load_fast=auto", "--load_fast=false"])
def test_runs_are_found_from_any_folder_and_listed_once(tmp_path, loader):
    served = tmp_path / "served"
    # Both folders are served; only the trainer's; only the trainer's, copied to another machine.
    feed(TensorBoardSink(served / "lightning_logs"), straggler(), served / "runs", name="1-both")
    feed(TensorBoardSink(served / "lightning_logs"), straggler(), tmp_path / "beside", name="2-beside")
    feed(TensorBoardSink(served / "lightning_logs"), straggler(), tmp_path / "gone", name="3-gone")
    shutil.rmtree(tmp_path / "gone")
    feed(TensorBoardSink(), straggler(), served / "runs", name="4-inside")
    damaged = Job(2, 20).write(served / "runs", "0-damaged")
    (damaged / "run.json").write_text("{")
    (served / "other").mkdir()
    (served / "other" / "run.json").write_text("{}")
    (served / "other" / "up").symlink_to(tmp_path / "nowhere")

    with tensorboard("--logdir", served, loader) as url:
        names = state(url, runs=5)["runs"]
        assert names == [
            "runs/4-inside",
            "lightning_logs/scaleguard-3-gone",
            "lightning_logs/scaleguard-2-beside",
            "runs/1-both",
            "runs/0-damaged",
        ]
        for name in names[:-1]:
            found = state(url, name)
            assert found["run"] == name
            assert "straggler on rank 1" in found["html"]
            assert "<b>60</b> steps" in found["html"]
            assert found["liveness"]["state"] == "finished"
        assert "run.json is damaged" in state(url, names[-1])["error"]
        assert state(url, str(tmp_path / "beside" / "2-beside"))["run"] == names[0]


def test_an_event_folder_alone_and_a_logdir_spec(tmp_path):
    feed(TensorBoardSink(), straggler(), tmp_path, name="1-events")
    plain = Job(2, 40).write(tmp_path, "2-plain")
    with tensorboard(f"--logdir_spec=a:{tmp_path / '1-events' / 'tensorboard'},b:{plain}") as url:
        plain_name, events_name = state(url, runs=2)["runs"]
        assert "Healthy" in state(url, plain_name)["html"]
        assert "straggler on rank 1" in state(url, events_name)["html"]


def test_the_search_survives_a_loop_of_links(tmp_path):
    Job(2, 20).write(tmp_path / "runs", "a")
    (tmp_path / "runs" / "up").symlink_to(tmp_path)
    assert list(RunList({tmp_path: ""}, None).folders().values()) == ["runs/a"]


def test_the_tab_imports_no_torch_and_cannot_stop_tensorboard():
    script = """
import sys, types
from importlib.metadata import entry_points
sys.modules["msgspec"] = None
(entry,) = entry_points(group="tensorboard_plugins", name="scaleguard")
context = types.SimpleNamespace(logdir=".", flags=None, data_provider=None)
assert entry.load()().load(context) is None
del sys.modules["msgspec"]
assert entry.load()().load(context).get_plugin_apps()
assert not {"torch", "plotly"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("The scaleguard tab is off") == 1


def test_a_stored_view_of_format_1_still_shows():
    assert "straggler on rank 1" in body(read_view(zlib.compress(SAMPLE.read_bytes())))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"junk", "damaged"), (zlib.compress(b"[]"), "damaged"), (zlib.compress(b'{"format": 2}'), "upgrade")],
)
def test_an_unreadable_view_says_why(content, cause):
    with pytest.raises(ScaleGuardError, match=cause):
        read_view(content)
