"""The HTML pages, in a real browser."""

import itertools

import msgspec
import pytest

from scaleguard import read_goodput
from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.present.comparison_view import comparison_view
from scaleguard.present.figures.style import PHASE_COLOURS
from scaleguard.present.goodput import goodput_view
from scaleguard.present.page import body, write_page
from scaleguard.present.tuning import tuning_view
from scaleguard.present.view import run_view
from scaleguard.records.launch import DIED, Ending
from scaleguard.records.tuning import Edit, Tried, Tuning
from scaleguard.scaling.compare import compare_runs
from scaleguard.storage.reader import RunFolder
from tests.analyse.test_mesh import laid_out
from tests.goodput.support import three_attempts
from tests.support.browser import MARKUP, WIDTHS, chromium, misfits, visit, wait_until_drawn
from tests.support.probes import probe_of
from tests.support.simulated import Job
from tests.support.updates import MODEL_FILE, hung, with_everything

BREAKOUT = "</script></title>\"'><script>throw 1</script>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def page_with(view, folder):
    with (folder / "page.html").open("wb") as file:
        write_page(view, file)
    return (folder / "page.html").as_uri()


def page_of(job, folder, name="run"):
    return page_with(run_view(*diagnose_folder(RunFolder(job.write(folder, name)))), folder)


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

        outline = page.locator("#phases .point path[style*='stroke-width: 4px']").bounding_box()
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
        page.set_viewport_size(WIDTHS["phone"])
        page.wait_for_function(
            "() => [...document.querySelectorAll('div.plot')].every((p) => p.layout.width < 360)"
        )
        assert misfits(page) == []
        assert (seen.errors, seen.outside) == ([], [])


@pytest.mark.parametrize("width", WIDTHS)
def test_every_figure_fits_and_a_phase_keeps_its_colour_in_both_themes(browser, tmp_path, width):
    update = with_everything(tmp_path)
    (tmp_path / "probe.json").write_bytes(msgspec.json.encode(probe_of(4, slow=3)))
    with (tmp_path / "page.html").open("wb") as file:
        update.write_page(file)
    with visit(browser, (tmp_path / "page.html").as_uri(), viewport=WIDTHS[width]) as seen:
        page = seen.page
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            page.wait_for_selector(f"html{'.dark' if theme == 'dark' else ''} body[data-drawn]")
            assert page.locator("div.plot").count() == 9
            assert misfits(page) == []
            forward = "rgb({}, {}, {})".format(*bytes.fromhex(PHASE_COLOURS["forward"][1:]))
            for figure in ("phases", "functions"):
                assert page.locator(f"#{figure} .point path[style*='fill: {forward}']").count()
        text = page.inner_text("main")
        for shown in (
            "wider model",
            "123,457",
            f"{MODEL_FILE}:31",
            "ended at step 160",
            "the loader's batch size",
        ):
            assert shown in text
        assert "`" not in text and page.locator("article code", has_text="scaleguard probe").count()
        assert (seen.errors, seen.outside) == ([], [])


def test_step_axes_have_whole_numbers_and_a_names_backticks_stay(browser, tmp_path):
    with visit(browser, page_of(Job(2, 8).set(warmup_steps=5).facts([1], host="a`b`c"), tmp_path)) as seen:
        seen.page.wait_for_selector("body[data-drawn]")
        for figure in ("#lateness .xtick", "#progress .x2tick"):
            ticks = seen.page.locator(f"{figure} text").evaluate_all(
                "all => all.map((one) => one.__data__.x)"
            )
            assert ticks and all(tick == round(tick) for tick in ticks)
    job = Job(2).add("backward", 40, ranks=[1]).facts([1], host="a`b`c")
    assert "Rank 1 (a`b`c)" in body(run_view(job.run(), job.report()))


@pytest.mark.parametrize("steps", [60, 0])
def test_a_mailed_hang_has_the_culprit_and_the_users_line_on_a_phones_first_screen(browser, tmp_path, steps):
    url = page_of(hung(steps), tmp_path)
    with visit(browser, url, java_script_enabled=False, viewport=WIDTHS["phone"]) as seen:
        page = seen.page
        assert "hang on rank 1 (node1), in data, at __getitem__ (masking.py:9)" in page.inner_text("h1")
        for text in (f"{MODEL_FILE}:9", "Rank 1 (node1) is stuck"):
            box = page.locator("article li, article p", has_text=text).bounding_box()
            assert box["y"] + box["height"] < page.locator(".headlines").bounding_box()["y"]
            assert box["y"] + box["height"] < WIDTHS["phone"]["height"] / 2
        assert page.locator("pre span >> visible=true").count() == 43
        own = page.locator("details[open] .own")
        assert own.all_text_contents() == ["train.py:3 in <module>\n", f"{MODEL_FILE}:9 in __getitem__\n"]
        assert page.inner_text(".name .live") == "live"
        assert page.locator("#table-ranks tbody tr").count() == (2 if steps else 0)
        assert "still going" in page.inner_text("main")


def test_a_comparison_shows_measured_and_forecast_scaling(browser, tmp_path):
    runs = [Job(ranks, comm_ms=50).write(tmp_path, name) for ranks, name in ((4, MARKUP), (1, "one"))]
    with visit(
        browser, page_with(comparison_view(compare_runs(runs)), tmp_path), viewport=WIDTHS["phone"]
    ) as seen:
        page = seen.page
        page.wait_for_selector("body[data-drawn]")
        traces = {trace["name"]: trace for trace in page.evaluate("document.querySelector('#scaling').data")}
        assert traces["measured"]["x"] == [1, 4]
        assert traces["measured"]["y"][1] == pytest.approx(traces["ideal"]["y"][1] / 2, rel=0.03)
        assert traces["forecast"]["x"] == [4, 8, 16]
        assert MARKUP.replace(" ", "") in page.locator("#phases .ytick text").first.text_content().replace(
            " ", ""
        )
        assert MARKUP in page.inner_text("#table-runs")
        assert page.locator("#table-loss tbody td").first.inner_text() == "comm"
        assert f"{MARKUP}: communication-bound" in page.inner_text("article")
        assert misfits(page) == []
        assert (seen.errors, seen.outside) == ([], [])


def killed(job):
    return job.set(state="failed", endings=(Ending(how=DIED, ranks=(0,), step=job.steps),))


@pytest.mark.parametrize("width", WIDTHS)
def test_a_comparison_with_a_killed_run_tells_one_story_with_legible_labels(browser, tmp_path, width):
    jobs = [
        killed(Job(1, 9, phases_ms={"forward": 60})),
        Job(1),
        Job(1),
        Job(2, comm_ms=45),
        Job(2, comm_ms=48),
    ]
    jobs += [Job(16, comm_ms=20), killed(Job(32, 9, comm_ms=300))]
    for job in jobs:
        job.write(tmp_path / "runs")
    comparison = compare_runs(tmp_path / "runs")
    assert (comparison.reference, comparison.pair) == (1, (1, 5))
    with visit(browser, page_with(comparison_view(comparison), tmp_path), viewport=WIDTHS[width]) as seen:
        page = seen.page
        page.wait_for_selector("body[data-drawn]")
        sizes, pace, efficiency = page.locator(".headlines b").all_inner_texts()
        assert sizes == "1 → 16" and f"is {pace} times as fast" in page.inner_text("h1").replace(
            " are ", " is "
        )
        assert f"an efficiency of {efficiency}" in page.inner_text("h1")
        assert efficiency in page.locator("#scaling .textpoint >> visible=true").all_text_contents()
        assert page.locator("#table-runs tbody tr").count() == len(jobs)
        assert (misfits(page), seen.errors) == ([], [])


def test_evidence_is_in_words_and_units(browser, tmp_path):
    with visit(browser, page_of(Job(2).add("backward", 40, ranks=[1]), tmp_path)) as seen:
        shown = seen.page.locator(".evidence span").all_inner_texts()
    assert shown[:4] == [
        "hosts: node1",
        "time on the culprit: 70 ms",
        "time on the peers: 30 ms",
        "late steps: 100%",
    ]
    assert "_" not in "".join(shown)


def tuned(folder):
    interval = {"speedup": 2.41, "speedup_low": 2.3, "speedup_high": 2.52}
    trials = [
        Tried(
            settings={},
            change="num_workers=4",
            why="input-bound",
            reason="It is faster.",
            pairs=3,
            kept=True,
            **interval,
        ),
        Tried(
            settings={},
            change="gradient_as_bucket_view=true",
            why="communication-bound",
            reason="It failed.",
            pairs=0,
            kept=False,
        ),
        Tried(
            settings={},
            change="persistent_workers=true",
            why="worker-restart",
            reason="No gain.",
            pairs=3,
            kept=False,
            speedup=1.0,
            speedup_low=0.97,
            speedup_high=1.03,
        ),
    ]
    edit = Edit(change="num_workers=4", place=f"{MODEL_FILE}:12", text="DataLoader(..., num_workers=4)")
    return tuning_view(
        Tuning(
            verdict="It is 2.41 times as fast.",
            world_size=2,
            steps=40,
            step_ms=90,
            confirmed=True,
            settings={"num_workers": 4},
            edits=[edit],
            trials=trials,
            promising=[edit],
            **interval,
        )
    )


def restarted(folder):
    three_attempts(folder / "runs")
    return goodput_view(read_goodput(folder / "runs"))


def split(folder):
    job = laid_out(data=4, pipeline=4, tensor=4, ranks_per_host=8, steps=24).add("forward", 40, range(8, 16))
    view = run_view(job.run(), job.report())
    assert "mesh" in [figure.key for figure in view.figures]
    return view


@pytest.mark.parametrize("view", [tuned, restarted, split])
def test_tuning_goodput_and_the_mesh_fit_a_phone_and_a_desktop_in_both_themes(browser, tmp_path, view):
    with visit(browser, page_with(view(tmp_path), tmp_path)) as seen:
        for width, theme in (
            ("desktop", "dark"),
            ("phone", "dark"),
            ("phone", "light"),
            ("desktop", "light"),
        ):
            seen.page.set_viewport_size(WIDTHS[width])
            seen.page.emulate_media(color_scheme=theme)
            wait_until_drawn(seen.page, width, theme)
            assert misfits(seen.page) == []
        assert seen.page.locator("div.plot").count() and (seen.errors, seen.outside) == ([], [])
