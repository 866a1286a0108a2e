"""The size of report.html for 300 slices of 512 x 512, and the time to write it and to open it."""

import shutil
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import typer
from common import format_table, publish_results
from playwright.sync_api import sync_playwright

from diffpost.inference.loop import iterate_posterior
from diffpost.inference.options import DenoiseOptions
from diffpost.inference.plan import make_inference_plan
from diffpost.io.files import read
from diffpost.reporting.images import ReportImages
from diffpost.reporting.report import render_report
from diffpost.volume.arrays import from_array

SLICE_COUNT, OPEN_COUNT = 300, 3
OFFLINE_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
RECORD_DRAW_TIMES = """
window.drawTimes = {};
new MutationObserver((changes) => {
  for (const { target } of changes) if (target.ariaBusy === "false") drawTimes[target.id] ??= performance.now() / 1000;
}).observe(document, { subtree: true, attributeFilter: ["aria-busy"] });
"""


def write_long_report(source: Path, path: Path) -> tuple[float, float]:
    """Write a report that repeats the posterior of `source`. Return the CPU seconds a slice to denoise and to write."""
    scan = read(source)
    plan = make_inference_plan(scan, DenoiseOptions(seed=0, device="cpu"))
    next(iterate_posterior(plan, scan, range(1)))  # Warm-up
    start_time = time.process_time()
    posteriors = [posterior for slab in iterate_posterior(plan, scan) for posterior in slab]
    denoising_seconds = (time.process_time() - start_time) / len(scan)

    hu = np.resize(scan.hu.astype(np.int16), (SLICE_COUNT, *scan.shape[1:]))
    long_scan = from_array(hu, (abs(scan.step), *scan.spacing))
    start_time = time.process_time()
    images = ReportImages(long_scan, sample_count=0, interval_level=0.9)
    for index, posterior in zip(range(SLICE_COUNT), cycle(posteriors)):
        images.add(posterior._replace(slice_index=index))
    path.write_text(render_report(plan.make_record(long_scan), [images]), encoding="utf-8")
    return denoising_seconds, (time.process_time() - start_time) / SLICE_COUNT


def measure_opening(path: Path) -> list[float]:
    """Return the least seconds until the axial view is drawn and until all views are, and the page's CPU seconds."""
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        for _ in range(OPEN_COUNT):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.add_init_script(RECORD_DRAW_TIMES)
            session = page.context.new_cdp_session(page)
            session.send("Performance.enable", {"timeDomain": "threadTicks"})
            page.goto(path.as_uri())
            page.wait_for_function("drawTimes.coronal && drawTimes.sagittal", polling=200)
            metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
            draw_times = page.evaluate("drawTimes")
            times.append([draw_times["axial"], max(draw_times.values()), metrics["ThreadTime"]])
            page.close()
    return np.min(times, 0).tolist()


def main(data: Path) -> None:
    """DATA holds volumes/val. Chromium must be on PATH."""
    source = min((data / "volumes/val").glob("*.npz"))
    with tempfile.TemporaryDirectory() as directory:
        denoising_seconds, report_seconds = write_long_report(source, path := Path(directory, "report.html"))
        axial_seconds, all_seconds, page_seconds = measure_opening(path)
        rows = [
            ["Size (MB)", path.stat().st_size / 1e6],
            ["Denoising, with no samples (CPU ms a slice)", 1000 * denoising_seconds],
            ["Writing the report (CPU ms a slice)", 1000 * report_seconds],
            ["Opening, until the axial view is drawn (s)", axial_seconds],
            ["Opening, until all three views are complete (s)", all_seconds],
            ["Opening, CPU time of the page's main thread (s)", page_seconds],
        ]
    publish_results(
        "report",
        f"The posterior of {source.stem}, repeated to {SLICE_COUNT} slices of 512 × 512; each slice is compressed by "
        f"itself. The best of {OPEN_COUNT} openings in headless Chromium at 1440 × 900, without a GPU.",
        format_table(["Report", "Value"], rows, digits=1),
    )


if __name__ == "__main__":
    typer.run(main)
