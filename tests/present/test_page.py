"""The HTML pages, in a real browser."""

import itertools

import msgspec
import pytest

from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.present.comparison_view import comparison_view
from scaleguard.present.page import write_page
from scaleguard.present.view import run_view
from scaleguard.records.report import Finding
from scaleguard.scaling.compare import compare_runs
from scaleguard.storage.reader import RunFolder
from tests.support.browser import MARKUP, chromium, visit
from tests.support.probes import probe_of
from tests.support.simulated import Job

BREAKOUT = "</script></title>\"'><script>throw 1</script>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def page_of(job, folder, name="run"):
    with (folder / "page.html").open("wb") as file:
        write_page(run_view(*diagnose_folder(RunFolder(job.write(folder, name)))), file)
    return (folder / "page.html").as_uri()


def test_the_culprit_is_on_the_first_screen_and_names_show_as_typed(browser, tmp_path):
    job = Job(4, comm_ms=4).add("callbacks", 40, ranks=[1], name=BREAKOUT)
    job.facts([1], host=MARKUP).facts(environment={"NCCL_DEBUG": BREAKOUT}, device={"name": BREAKOUT})
    probe = probe_of(4, slow=1)
    probe.hosts[1] = msgspec.structs.replace(probe.hosts[1], name=MARKUP)
    (tmp_path / "probe.json").write_bytes(msgspec.json.encode(probe))
    with visit(browser, page_of(job, tmp_path, MARKUP)) as seen:
        page = seen.page
        page.wait_for_selector("body[data-drawn]")
        assert page.title() == f"ScaleGuard: {MARKUP}"
        assert "straggler on rank 1, in callbacks" in page.inner_text("h1")
        assert BREAKOUT in page.inner_text("article")
        assert (
            page.locator(".plot .main-svg >> visible=true").count() >= page.locator("div.plot").count() == 5
        )
        culprit = page.locator("#phases .ytick text", has_text="▶")
        assert culprit.text_content() == f"▶ rank 1 ({MARKUP})"
        assert culprit.bounding_box()["y"] < page.viewport_size["height"]
        assert page.locator("#links .ytick text", has_text="▶").text_content() == f"▶ {MARKUP}"
        assert MARKUP in page.inner_text("#table-hosts .culprit")
        assert BREAKOUT in page.inner_text("#table-settings")

        outline = page.locator("#phases .shapelayer path").first.bounding_box()
        page.mouse.move(outline["x"] + outline["width"] / 2, outline["y"] + outline["height"] / 2)
        assert f"({MARKUP})callbacks: 40.2 ms" in page.locator("#phases .hovertext").text_content()
        assert page.locator("main img, main script").count() == 0
        assert (seen.errors, seen.outside) == ([], [])


def test_256_ranks_are_legible_in_light_and_dark(browser, tmp_path):
    job = Job(256, 24, ranks_per_host=8).add("data", 30, ranks=[77])
    with visit(browser, page_of(job, tmp_path)) as seen:
        page = seen.page
        page.wait_for_selector("body[data-drawn]")
        boxes = [label.bounding_box() for label in page.locator("#phases .ytick text").all()]
        assert all(above["y"] + above["height"] <= below["y"] for above, below in itertools.pairwise(boxes))
        assert page.locator("#lateness .ytick text", has_text="▶").text_content() == "▶ rank 77 (node9)"

        colours = """() => [getComputedStyle(document.body).backgroundColor,
                            document.querySelector("#phases .ytick text").style.fill]"""
        assert page.evaluate(colours) == ["rgb(255, 255, 255)", "rgb(27, 31, 36)"]
        page.emulate_media(color_scheme="dark")
        page.wait_for_function(f"() => ({colours})().join() == 'rgb(28, 31, 35),rgb(231, 233, 236)'")
        assert (seen.errors, seen.outside) == ([], [])


def test_the_text_reads_without_scripts_and_holds_a_hangs_stacks(browser, tmp_path):
    stacks = [{"ranks": [1], "frames": ["train.py:3 in <module>", "data.py:9 in __getitem__"]}]
    hang = Finding(
        rule="hang",
        severity="critical",
        ranks=[1],
        message="Stuck.",
        evidence={"stacks": stacks},
        fix="Look.",
    )
    url = page_of(Job(2).set(state="running", recorded=(hang,)), tmp_path)
    with visit(browser, url, java_script_enabled=False) as seen:
        assert "hang on rank 1" in seen.page.inner_text("h1")
        assert seen.page.text_content("pre") == "train.py:3 in <module>\ndata.py:9 in __getitem__"
        assert seen.page.locator("#table-ranks tbody tr").count() == 2
        assert "still going" in seen.page.inner_text("main")


def test_a_comparison_shows_measured_and_forecast_scaling(browser, tmp_path):
    runs = [Job(ranks, comm_ms=50).write(tmp_path, name) for ranks, name in ((4, MARKUP), (1, "one"))]
    with (tmp_path / "page.html").open("wb") as file:
        write_page(comparison_view(compare_runs(runs)), file)
    with visit(browser, (tmp_path / "page.html").as_uri()) as seen:
        page = seen.page
        page.wait_for_selector("body[data-drawn]")
        traces = {trace["name"]: trace for trace in page.evaluate("document.querySelector('#scaling').data")}
        assert traces["measured"]["x"] == [1, 4]
        assert traces["measured"]["y"][1] == pytest.approx(traces["ideal"]["y"][1] / 2, rel=0.03)
        assert traces["forecast"]["x"] == [4, 8, 16]
        assert MARKUP in page.locator("#phases .ytick text").first.text_content()
        assert MARKUP in page.inner_text("#table-runs")
        assert page.locator("#table-loss tbody td").first.inner_text() == "comm"
        assert "run 1: communication-bound" in page.inner_text("article")
        assert (seen.errors, seen.outside) == ([], [])
