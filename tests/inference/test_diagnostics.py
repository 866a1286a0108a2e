"""Self-checks pass on correct runs, and fail with a warning on wrong ones."""

import numpy as np
import pytest
from dicom_cases import phantom

import diffpost
from diffpost import CheckWarning, CTNoise, White
from diffpost.inference.diagnostics import MAX_ENCLOSED_FRACTION, measure_bone_enclosure
from diffpost.io.files import read_scans


@pytest.fixture(scope="module")
def noisy():
    return diffpost.simulate(phantom(2, 128, 128, sigma=0), CTNoise(30), seed=0)


@pytest.mark.parametrize("options", [{}, {"sigma": 30}, {"noise": CTNoise(30)}, {"dose_factor": 2}, {"dose_factor": 1}])
def test_correct_noise_passes_every_check(noisy, options, recwarn):
    checks = diffpost.denoise(noisy, **options).checks
    assert len(checks) >= 3
    assert [check.name for check in checks if not (check.passed and check.value <= check.upper)] == []
    assert not [warning for warning in recwarn if warning.category is CheckWarning]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"sigma": 15}, "measured noise level"),
        ({"noise": CTNoise(15)}, "measured noise level"),
        ({"sigma": 40}, "measured noise level"),
        ({"sigma": 60}, "level of the removed noise"),
        ({"noise": White(30)}, "noise correlation"),
        ({"spacing": 0.1}, "pixel size"),
    ],
)
def test_wrong_description_fails_a_check_and_warns(noisy, options, name):
    with pytest.warns(CheckWarning) as warnings:
        post = diffpost.denoise(noisy, **options)
    assert any(name in str(warning.message) for warning in warnings)
    assert not next(check for check in post.checks if check.name == name).passed


@pytest.mark.parametrize("index", [0, 17, 29])
def test_metal_in_any_slice_fails_the_density_check(index):
    hu = phantom(30, 32, 32, sigma=30).astype(np.float32)
    hu[index, 12:18, 12:18] = 30_000
    with pytest.warns(CheckWarning, match="densest.* is 30000 HU"):
        diffpost.denoise(hu, White(30))


def test_bone_enclosure_separates_heads_from_bodies(data):
    def measure_scan(scan):
        return max(measure_bone_enclosure(scan.slice(index)) for index in range(len(scan)))

    assert measure_scan(diffpost.read(data / "dicom/ge_tilt_uneven_spacing")) > MAX_ENCLOSED_FRACTION
    assert max(map(measure_scan, read_scans(data / "ct/val"))) < MAX_ENCLOSED_FRACTION
