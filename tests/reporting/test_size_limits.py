"""A report stays within its size, and states what it reduced."""

import numpy as np
import pytest
from dicom_cases import phantom
from report_pages import Viewer, list_slice_indices, make_posterior, write_report

from diffpost.reporting import reduction, slice_encoder
from diffpost.volume.arrays import from_array


def scale_limits(monkeypatch, side, slice_count):
    """Scale the limits, so that `slice_count` slices of `side` x `side` pixels are as large as the largest report."""
    monkeypatch.setattr(reduction, "STANDARD_SLICE_PIXELS", side**2 * slice_count / reduction.MAX_STANDARD_SLICES)
    budget = slice_encoder.MAX_IMAGE_DATA_BYTES * slice_count * side**2 / (reduction.MAX_STANDARD_SLICES * 512**2)
    monkeypatch.setattr(slice_encoder, "MAX_IMAGE_DATA_BYTES", budget)
    return budget


def count_image_bytes(html):
    return sum(len(line) for line in html.splitlines() if 'id="slice-' in line)


@pytest.mark.parametrize(("slice_count", "sigma"), [(2, 400), (8, 30), (16, 30), (16, 300), (40, 30)])
def test_image_data_stays_within_budget(monkeypatch, tmp_path, slice_count, sigma):
    budget = scale_limits(monkeypatch, 128, 16)
    scan = from_array(phantom(slice_count, 128, 128, sigma=sigma), (1, 1, 1))
    html = write_report(tmp_path / "report.html", scan, samples=4).read_text(encoding="utf-8")
    markup_bytes = 600 * len(list_slice_indices(html))
    assert 0.6 * budget < count_image_bytes(html) < budget + markup_bytes


def test_lossy_values_are_within_their_stated_error(browser, monkeypatch, tmp_path):
    scale_limits(monkeypatch, 100, 12)
    hu = phantom(4, 90, 101, sigma=30)
    hu[:, 40:43, 20:23] = 50_000  # Metal, beyond 16 bits
    scan = from_array(hu, (2, 1, 1))
    with Viewer(browser, write_report(tmp_path / "report.html", scan, samples=1)) as viewer:
        assert "4 slices are compressed with loss" in viewer.get_text("#reduction")
        assert viewer.get_text("#cursor-mean").startswith("≈")
        stated_error = float(viewer.get_text("#precision").split("up to ")[1].split()[0])
        errors = {name: [] for name in ("mean", "input", "sample", "std", "interval")}
        for pane, fraction in [(pane, k / 13) for pane in ("axial", "coronal", "sagittal") for k in range(2, 12)]:
            box = viewer.page.locator(f"#{pane} canvas").bounding_box()
            viewer.move_mouse(pane, fraction * box["width"], box["height"] / 2)
            cursor = viewer.read_cursor()
            index, *pixel = cursor["index"]
            _, ct_slice, marginal, samples = make_posterior(scan, index, 1)
            expected = {
                "mean": marginal.mean.clip(-1024),
                "input": ct_slice.hu,
                "sample": samples[0],
                "std": marginal.std,
            }
            for name, image in expected.items():
                errors[name].append(cursor[name] - image[*pixel])
            errors["interval"].append(np.ptp(cursor["interval"]) - np.ptp(marginal.interval(0.9), 0)[*pixel])
    rms = {name: np.sqrt(np.mean(np.square(values))) for name, values in errors.items()}
    assert 0.5 * stated_error < rms["mean"] < 1.5 * stated_error
    assert max(rms["input"], rms["sample"]) < 8
    assert rms["std"] < 0.5
    assert rms["interval"] < 2


def test_skipped_slices_and_pixels_keep_their_indices(browser, monkeypatch, tmp_path):
    scale_limits(monkeypatch, 40, 4)
    monkeypatch.setattr(reduction, "MAX_REDUCED_SIDE", 40)
    monkeypatch.setattr(slice_encoder, "MAX_IMAGE_DATA_BYTES", 1e6)
    scan = from_array(phantom(11, 79, 80, sigma=15), (2, 1, 1))
    path = write_report(tmp_path / "report.html", scan)
    assert list_slice_indices(path.read_text(encoding="utf-8")) == [0, 3, 6, 9]
    with Viewer(browser, path) as viewer:
        assert "Only 1 slice in 3 is here: 4 of 11. Only 1 row and column in 2" in viewer.get_text("#reduction")
        assert "slice 7 of 11" in viewer.get_text("#axial .location")
        cursor = viewer.read_cursor()
        assert cursor["index"] == (6, 40, 40)
        assert cursor["input"] == pytest.approx(scan.hu[6, 40, 40], abs=2)
