from dataclasses import replace

import numpy as np
import pytest
import torch

from diffpost import CTNoise, estimate_noise, read, simulate
from diffpost.ct.blocks import measure_blocks
from diffpost.errors import InputError, SettingError
from diffpost.volume.arrays import as_scan
from diffpost.volume.geometry import Run

SPACING = (1.0, 0.8, 0.8)
RADIUS = np.hypot(*(np.indices((192, 192)) - 95.5))
DISC = np.where(RADIUS < 85, 40, -1000).astype(np.float32)


def make_volume(noise, slice_count=6):
    return simulate(np.stack([DISC] * slice_count), noise, spacing=SPACING, seed=0)


@pytest.mark.parametrize("expected", [0, 0.2, 0.5, 0.8])
@pytest.mark.parametrize("shape", [{}, {"spectrum": None, "unevenness": 0, "streaks": 0}], ids=["ct", "white"])
def test_slice_correlation_is_recovered(expected, shape):
    volume = make_volume(CTNoise(30, slice_correlation=expected, **shape), 10)
    assert estimate_noise(volume, SPACING).slice_correlation == pytest.approx(expected, abs=0.05)


def test_slice_correlation_is_zero_without_neighbours():
    volume = make_volume(CTNoise(30, slice_correlation=0.6))
    assert estimate_noise(volume, SPACING[1:]).slice_correlation == 0


def test_slice_correlation_ignores_run_boundaries():
    volume = make_volume(CTNoise(30))[[0, 0, 1, 1, 2, 2]]  # Each boundary separates two identical slices
    runs = (Run(range(1), None), Run(range(1, 3), 1.0), Run(range(3, 5), 1.0), Run(range(5, 6), None))
    assert estimate_noise(replace(as_scan(volume, SPACING), runs=runs)).slice_correlation < 0.1


def test_real_overlapping_slices_are_correlated(data):
    assert 0.5 < estimate_noise(read(data / "volumes/val/c4kckits_KiTS-00001__0.npz")).slice_correlation < 0.8


@pytest.mark.parametrize("seed", range(8))
def test_clipping_does_not_bias_band_energies(seed):
    hu = torch.from_numpy(simulate(np.full((192, 192), 40.0), CTNoise(30, unevenness=0), seed=seed))
    low, high = 40 + 30 * np.random.default_rng(seed).uniform(1.9, 4, 2) * [-1, 1]
    expected, actual = (measure_blocks(image, SPACING[1:]).energy[:, 2:6].mean() for image in (hu, hu.clamp(low, high)))
    assert (actual / expected).sqrt() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("window", [(-160, 240), (-200, 300), (-1000, 160), (-300, 3000)])
def test_window_does_not_bias_sigma(window):
    volume = make_volume(CTNoise(30), 2)
    assert estimate_noise(volume.clip(*window)).sigma == pytest.approx(estimate_noise(volume).sigma, rel=0.04)


def test_constant_background_does_not_bias_sigma():
    volume = make_volume(CTNoise(30, unevenness=0), 2)
    volume[:, 60:130, 30:120] = 0
    assert estimate_noise(volume).sigma == pytest.approx(30, rel=0.05)


def test_error_names_clipping_if_no_block_remains():
    bright = np.where(RADIUS < 85, make_volume(CTNoise(20), 1)[0] + 200, DISC)
    with pytest.raises(InputError, match="clip"):
        estimate_noise(bright.clip(max=240))


def test_level_map_follows_noise_that_attenuation_does_not_predict():
    level = np.linspace(20, 40, 192, dtype=np.float32)
    hu = DISC + level * (make_volume(CTNoise(1, unevenness=0), 1)[0] - DISC)
    noise = estimate_noise(hu, 0.8).on(torch.from_numpy(hu), (0.8, 0.8))
    errors = np.log(noise.sigma * noise.level[0, 0].numpy() / level)[RADIUS < 80]
    assert np.sqrt(np.mean(errors**2)) < 0.07  # A uniform level gives 0.14


def test_measured_sigma_is_kept_if_sigma_is_given():
    noise = estimate_noise(make_volume(CTNoise(30), 1), sigma=15)
    assert noise.sigma == 15
    assert noise.measured_sigma == pytest.approx(30, rel=0.05)


def test_white_noise_has_no_electronic_part():
    assert estimate_noise(np.random.default_rng(0).normal(40, 25, (128, 128))).electronic_ratio == 0


@pytest.mark.parametrize("sigma", [0, -5, np.nan, np.inf, 1e9, "20"])
def test_invalid_sigma_is_rejected(sigma):
    with pytest.raises(SettingError, match="sigma must be"):
        estimate_noise(DISC, sigma=sigma)


@pytest.mark.parametrize("shape", [(15, 300), (16, 16), (17, 400), (40, 21)])
def test_small_slices_are_supported_with_given_sigma(shape):
    hu = np.random.default_rng(0).normal(40, 25, shape).astype(np.float32)
    assert simulate(hu, estimate_noise(hu, sigma=25), seed=0).std() == pytest.approx(25 * 2**0.5, rel=0.15)
