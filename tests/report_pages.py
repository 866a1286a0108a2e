"""Make reports without a denoiser, and drive their viewer in a browser."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

from diffpost.inference.loop import SlicePosterior
from diffpost.io.run_record import RunRecord
from diffpost.reporting.images import ReportImages
from diffpost.reporting.report import render_report
from diffpost.uncertainty.intervals import MarginalPosterior

IS_IDLE = "!document.getElementById('viewer').hidden && !document.querySelector('[aria-busy=true]')"


def make_posterior(scan, index, sample_count=0):
    """Return a posterior of one slice whose mean is its input rounded to 16 HU, and whose std grows with the column."""
    ct_slice = scan.slice(index)
    mean = 16 * np.rint(ct_slice.hu / 16)
    std = np.broadcast_to(np.linspace(5, 15, mean.shape[1], dtype=np.float32), mean.shape)
    samples = mean + np.random.default_rng(index).normal(0, 10, (sample_count, *mean.shape)).astype(np.float32)
    return SlicePosterior(index, ct_slice, MarginalPosterior(mean, std, np.zeros_like(mean)), samples)


def make_record(scan, **fields):
    defaults = {"prior": {}, "noise": {}, "device": "cpu", "samples": 0, "sampler": "multistep", "calls": None}
    return RunRecord(scan=scan.description, **defaults | {"seed": 0, "dose_factor": None} | fields)


def write_report(path, scan, masks=None, regions=(), **fields):
    """Write the report of `make_posterior` to `path`. `masks` maps labels to [n, h, w]; `fields` go to `RunRecord`."""
    record = make_record(scan, **fields)
    images = ReportImages(scan, record.samples, 0.9)
    for index in range(len(scan)):
        slice_masks = {label: mask[index] for label, mask in (masks or {}).items() if mask[index].any()}
        images.add(make_posterior(scan, index, record.samples), slice_masks)
    path.write_text(render_report(record, [images], regions), encoding="utf-8")
    return path


def list_slice_indices(html):
    return sorted(map(int, re.findall(r'id="slice-(\d+)"', html)))


def decode_picture(data):
    """Return a base-64 picture as an RGB array of integers."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB"), int)


class Viewer:
    """A report that is open as a file in an offline page. On exit it asserts that there was no error and no request."""

    def __init__(self, browser, path, width=1100, height=700, **options):
        self.page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
        self.problems = []
        self.page.on("pageerror", lambda error: self.problems.append(error.message))
        self.page.on("console", lambda message: message.type == "error" and self.problems.append(message.text))
        self.page.on("request", lambda request: request.is_navigation_request() or self.problems.append(request.url))
        self.page.goto(Path(path).as_uri())
        self.wait_until_idle()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.page.close()
        assert not self.problems

    def wait_until_idle(self):
        self.page.wait_for_function(IS_IDLE)

    def get_text(self, selector):
        self.wait_until_idle()
        return self.page.locator(selector).inner_text()

    def select_layer(self, label):
        self.page.locator("#layers").get_by_text(label, exact=True).click()

    def read_canvas(self, pane):
        """Return what a pane displays, [height, width, 3]."""
        self.wait_until_idle()
        return decode_picture(self.page.locator(f"#{pane} canvas").evaluate("c => c.toDataURL()").partition(",")[2])

    def move_mouse(self, pane, x, y):
        """Move the mouse to a point of a pane's canvas, and return that point in the window."""
        box = self.page.locator(f"#{pane} canvas").bounding_box()
        self.page.mouse.move(*(point := (box["x"] + x, box["y"] + y)))
        return point

    def read_cursor(self):
        """Return each value at the cursor by name: a number in HU, the two bounds of `interval`, and the `index`."""
        self.wait_until_idle()
        texts = self.page.locator("#cursor td").evaluate_all("cells => cells.map(cell => [cell.id, cell.textContent])")
        values = {}
        for cell_id, text in texts:
            numbers = [json.loads(number) for number in re.findall(r"-?[\d.]+", text.replace("−", "-"))]
            values[cell_id.removeprefix("cursor-")] = numbers[0] if len(numbers) == 1 else tuple(numbers)
        return values
