from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from diffpost import CTNoise, estimate_noise, read, simulate
from diffpost.ct.denoiser_input import prepare_slab_input
from diffpost.ct.dose import make_dose_bridge
from diffpost.ct.simulation import compute_added_noise, make_simulated_scan
from diffpost.diffusion.noise import Purpose, RandomStreams, White
from diffpost.errors import SettingError
from diffpost.volume.arrays import as_scan
from diffpost.volume.geometry import Run
from diffpost.volume.units import to_hu

SPACING = (1.0, 0.8, 0.8)
NOISE = CTNoise(30, profile=tuple(np.linspace(0.7, 1.4, 9)), slice_correlation=0.6)


@pytest.fixture(scope="module")
def scan():
    runs = (Run(range(6), 1.0), Run(range(6, 7), None), Run(range(7, 9), 1.0))
    return replace(as_scan(np.full((9, 48, 48), 40.0), SPACING), runs=runs)


def test_each_run_is_one_draw_of_volume_noise(scan):
    actual = simulate(scan, NOISE, seed=3)
    for indices, step in scan.runs:
        x, noise = prepare_slab_input([scan.slice(i) for i in indices], NOISE, indices, step, torch.device("cpu"))
        expected = to_hu(noise.corrupt(x, RandomStreams(3, Purpose.SIMULATION, [(i,) for i in indices])))
        np.testing.assert_allclose(actual[indices], expected[:, 0], atol=1e-3)


def test_slices_do_not_depend_on_access_order_or_threads(scan):
    order = np.random.default_rng(0).permutation(9).tolist()
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(make_simulated_scan(scan, NOISE, None, 3).pixels, order))
    np.testing.assert_array_equal(actual, simulate(scan, NOISE, seed=3)[order])


def test_dose_factor_uses_measured_slice_correlation():
    routine = simulate(np.full((8, 96, 96), 40.0), CTNoise(15, slice_correlation=0.5), spacing=SPACING, seed=0)
    added = simulate(routine, dose_factor=0.25, spacing=SPACING, seed=1) - routine
    assert np.corrcoef(added[:-1].ravel(), added[1:].ravel())[0, 1] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("electronic_ratio", "variance_factor"), [(0, 4), (0.1, 5.6 / 1.1)])
def test_quarter_dose_variance_matches_closed_form(electronic_ratio, variance_factor):
    added = compute_added_noise(CTNoise(20, electronic_ratio=electronic_ratio), 0.25)
    assert added.sigma == pytest.approx(20 * (variance_factor - 1) ** 0.5)


def test_dose_bridge_removes_the_simulated_variance():
    added = compute_added_noise(CTNoise(20, electronic_ratio=0.05), 0.25)
    bridge = make_dose_bridge(White(float(np.hypot(20, added.sigma))), 4, 0, electronic_ratio=0.2)
    assert float(bridge.retained) * bridge.noise.sigma**2 == pytest.approx(20**2)


@pytest.mark.parametrize("dose_factor", [0, 1, 4, -0.5, 1e-9, np.nan, "0.25"])
def test_invalid_dose_factor_is_rejected(scan, dose_factor):
    with pytest.raises(SettingError, match="dose_factor must be"):
        simulate(scan, dose_factor=dose_factor)


@pytest.mark.parametrize("name", ["L143__B30", "L143__D45", "L192__B30", "L192__D45"])
def test_quarter_dose_noise_matches_real_pairs(data, name):
    scan, quarter = (read(data / "pairs" / dose / f"mayo_{name}.npz") for dose in ("full", "quarter"))
    full = scan.hu
    actual, expected = ((hu - full)[full > -500].std() for hu in (simulate(scan, dose_factor=0.25, seed=0), quarter.hu))
    assert actual == pytest.approx(expected, rel=0.08)
    assert estimate_noise(quarter).electronic_ratio > estimate_noise(scan).electronic_ratio
