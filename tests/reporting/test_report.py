"""The text of report.html and of a posterior in Jupyter, without a browser."""

import math
import re

import numpy as np
import pytest
from commands import run
from dicom_cases import phantom, write_series
from markupsafe import Markup
from report_pages import write_report

import diffpost
from diffpost.io.run_record import Check
from diffpost.volume.arrays import from_array

BASE64_RUN = re.compile(r"[A-Za-z0-9+/]{200,}")
PASSED = Check.from_value("pixel size", 0.7, 0.5, 1.0, "mm", "The pixels are unusual.")
FAILED = Check.from_value("enclosure by bone", 100, None, 90, "%", "The scan looks like a head.", decimals=0)


def read_text(path):
    """Return the text of a report that precedes its scripts."""
    return Markup(path.read_text(encoding="utf-8").split("</style>")[1].split("<script")[0]).striptags()


def test_scan_with_burned_in_text_gives_no_image_data(tmp_path):
    source = write_series(tmp_path / "in", phantom(3, 64, 64, sigma=30), BurnedInAnnotation="YES")
    run("denoise", source, "-o", tmp_path / "out")
    fragment = diffpost.denoise(diffpost.read(source))._repr_html_()
    for html in ((tmp_path / "out/report.html").read_text(encoding="utf-8"), fragment):
        assert not BASE64_RUN.search(html)
        assert "<script" not in html
        assert "burned-in text" in html


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ((), "This result is unchecked."),
        ((PASSED, PASSED), "All 2 checks passed."),
        ((PASSED, FAILED), "1 of 2 checks failed. Do not rely on this result. The scan looks like a head."),
    ],
)
def test_verdict_and_lesion_limitation_precede_the_images(tmp_path, checks, expected):
    path = write_report(tmp_path / "report.html", from_array(phantom(1)), checks=checks)
    top = read_text(path).split("Slice 1 of 1")[0]
    assert expected in top
    assert "faint lesions fade in the mean and in all samples alike" in top
    assert ('role="alert"' in path.read_text(encoding="utf-8")) == (FAILED in checks)


def test_regions_table_shows_intervals_and_omits_missing_values(tmp_path):
    liver = {"label": 1, "name": "liver", "voxel_count": 1200, "volume_ml": 0.034, "contrast_hu": math.nan}
    liver |= {"mean_hu": 0.0, "mean_hu_lower": -1.26, "mean_hu_upper": np.float64(1.26)}
    outside = {"label": 2, "name": "", "voxel_count": 0, "volume_ml": None, "mean_hu": None, "note": "Outside the scan"}
    text = read_text(write_report(tmp_path / "report.html", from_array(phantom(1)), regions=[liver, outside]))
    assert "liver 1,200 0.034 0.0 (−1.3 to 1.3) 2 0 Outside the scan" in text
    assert "Contrast" not in text


@pytest.mark.parametrize("hu", [phantom(1, 64, 64, sigma=30)[0], phantom(3, 64, 64, sigma=30)], ids=["slice", "series"])
def test_posterior_displays_itself_without_scripts_or_style_sheets(hu):
    html = diffpost.denoise(hu, dose_factor=2)._repr_html_()
    assert len(BASE64_RUN.findall(html)) >= 4
    assert not re.search("<script|<style|http", html)
    assert "2 × the dose" in html
    assert "orientation is unknown" in html
    assert 'id="verdict"' in html
