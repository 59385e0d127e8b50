"""Regenerates docs/report.png from a real two-rank job: `python -m tests.benchmarks.screenshot [FILE]`."""

import sys
import tempfile
import time
from pathlib import Path

from scaleguard.cli.report import report
from tests.support.browser import chromium, chromium_path, visit
from tests.support.hosts import why_no_hosts
from tests.support.jobs import Delay, Job, run_job

PICTURE = Path(__file__).parents[2] / "docs" / "report.png"
WIDTH_PX = 1128


def rebuild_mask() -> None:
    """The planted fault: 45 ms of Python."""
    until = time.perf_counter() + 0.045
    while time.perf_counter() < until:
        pass


def main() -> None:
    if chromium_path() is None:
        sys.exit("The screenshot needs chromium on PATH.")
    picture = Path(sys.argv[1]) if len(sys.argv) > 1 else PICTURE
    job = Job(
        trainer="lightning",
        steps=200,
        gradient_bytes=1_000_000,
        delays=(
            Delay("data", 3),
            Delay("optimizer", 4),
            Delay("forward", ranks=(1,), start=50, action=rebuild_mask),
        ),
        rates=None if why_no_hosts() else {},  # two hosts where network namespaces can be made
    )
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch) / "report.html"
        report.main([run_job(job, Path(scratch)).report.run_dir, "--html", str(page)], standalone_mode=False)
        # The picture is published, so it does not say where this checkout lies.
        page.write_text(page.read_text().replace(f"{PICTURE.parents[1]}/", ""))
        size = {"viewport": {"width": WIDTH_PX, "height": 800}, "device_scale_factor": 1.5}
        with chromium() as browser, visit(browser, page.as_uri(), **size) as seen:
            seen.page.wait_for_selector("body[data-drawn]")
            last = seen.page.locator("#progress").bounding_box()
            top = {"x": 0, "y": 0, "width": WIDTH_PX, "height": last["y"] + last["height"] + 8}
            seen.page.screenshot(path=picture, full_page=True, clip=top)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main()
