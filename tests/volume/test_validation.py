"""Seeded property tests of the value checks: windows, offsets and axis orders, in every format."""

import math

import nibabel as nib
import numpy as np
import pytest
from dicom_cases import outside_circle, phantom, write_series
from scipy.ndimage import gaussian_filter

from diffpost.errors import InputError
from diffpost.io.files import read, read_scans
from diffpost.volume.arrays import from_array

FORMATS = ["array", "npy", "nifti", "dicom"]


def make_body(slice_count, rows=64, columns=64, sigma=15, seed=0):
    """Return integer HU of air, fat, muscle and bone, with noise that is correlated in the plane only."""
    radius = np.hypot(*np.meshgrid(np.linspace(-1, 1, columns) / 0.8, np.linspace(-1, 1, rows) / 0.65))
    clean = np.select([radius < 0.2, radius < 0.8, radius < 1], [600, 50, -100], -1000)
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(slice_count, rows, columns)), (0, 0.9, 0.9))
    return (clean + sigma * noise / noise.std()).round().astype(np.float32)


def load_verified(hu, format_name, directory):
    if format_name == "array":
        return from_array(hu)
    if format_name == "npy":
        np.save(directory / "scan.npy", hu.astype(np.int16))
    elif format_name == "nifti":
        nib.Nifti1Image(hu.T.astype(np.int16), np.diag([0.7, 0.7, 2, 1])).to_filename(directory / "scan.nii.gz")
    else:
        write_series(directory, hu)
    scan = read(directory)
    scan.verify()
    return scan


@pytest.mark.parametrize("seed", range(24))
def test_random_offset_in_one_or_all_slices_is_rejected(tmp_path, seed):
    rng, hu = np.random.default_rng(seed), make_body(12, seed=seed)
    offset = rng.choice([1000, 1024, -1024, 2048, 8192, rng.integers(200, 900), -rng.integers(200, 900)])
    hu[rng.integers(12) if seed % 8 < 4 else slice(None)] += offset
    if padding := rng.choice([0, -1024, -2000]):
        hu[:, outside_circle(64, 64)] = padding
    with pytest.raises(InputError, match="not HU"):
        load_verified(hu, FORMATS[seed % 4], tmp_path)


@pytest.mark.parametrize("seed", range(24))
def test_random_window_in_soft_tissue_is_rejected(tmp_path, seed):
    rng, hu = np.random.default_rng(seed), make_body(12, seed=seed)
    low, high = [(rng.integers(-115, 20), rng.integers(100, 500)), (rng.integers(-1000, -150), rng.integers(40, 115))][
        seed % 3 == 0
    ]
    index = rng.integers(12) if seed % 8 < 4 else slice(None)
    hu[index] = hu[index].clip(low, high)
    with pytest.raises(InputError, match="clipped"):
        load_verified(hu, FORMATS[seed % 4], tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_random_wide_window_is_accepted_and_its_limits_are_exposed(tmp_path, seed):
    rng, padding = np.random.default_rng(seed), outside_circle(64, 64)
    low, high = rng.integers(-900, -160), rng.integers(200, 500)
    hu = np.where(padding, -2000, make_body(2, seed=seed).clip(low, high))
    ct_slice = load_verified(hu, FORMATS[seed % 4], tmp_path).slice(1)
    assert ct_slice.clip_limits == (low, high)
    np.testing.assert_array_equal(ct_slice.clipped, np.isin(hu[1], [low, high]))


def test_unclipped_slice_has_infinite_limits():
    assert from_array(make_body(1)).slice(0).clip_limits == (-math.inf, math.inf)


@pytest.mark.parametrize("blur", [0, 1.5])
def test_noise_free_water_phantom_is_accepted(blur):
    hu = gaussian_filter(np.where(phantom(1, 64, 64, sigma=0)[0] > -500, 0.0, -1000.0), blur)
    assert from_array(hu).shape == (1, 64, 64)


@pytest.mark.parametrize("format_name", FORMATS)
def test_one_rescaled_slice_is_rejected(tmp_path, format_name):
    hu = make_body(12)
    hu[2] = ((hu[2] + 160).clip(0, 400) * 255 / 400).round()
    with pytest.raises(InputError, match=r"(slice 2|0002\.dcm): .*0\.\.255"):
        load_verified(hu, format_name, tmp_path)


def test_multiplied_values_are_rejected():
    with pytest.raises(InputError, match="multiplied"):
        from_array(10 * make_body(2))


@pytest.mark.parametrize("seed", range(18))
def test_random_axis_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(96, 140))
    hu = make_body(int(rng.integers(2, 70)), rows, rng.choice([rows, rows + 17]), sigma=30, seed=seed)
    format_name = FORMATS[seed % 3]
    assert load_verified(hu, format_name, tmp_path).shape == hu.shape
    for axes in [(1, 2, 0), (2, 1, 0), (1, 0, 2)]:
        with pytest.raises(InputError, match=f"slices apparently on the {'last' if axes[2] == 0 else 'middle'} axis"):
            load_verified(hu.transpose(axes), format_name, tmp_path)


def test_stated_step_resolves_an_ambiguous_shape():
    hu = 40 + 10 * np.random.default_rng(0).normal(size=(40, 40, 50))
    with pytest.raises(InputError, match=r"transpose\(2, 0, 1\).*spacing=\(step"):
        from_array(hu)
    assert from_array(hu, (1, 1, 1)).shape == hu.shape


def test_later_changes_to_the_array_do_not_reach_the_scan():
    hu = make_body(2)
    scan, expected = from_array(hu), hu.copy()
    hu += 100
    np.testing.assert_array_equal(scan.hu, expected)


def test_real_crops_are_accepted_and_real_offsets_and_transposes_are_rejected(data):
    rng = np.random.default_rng(0)
    for scan in read_scans(data / "volumes" / "val"):
        hu = scan.hu[:, ::2, ::2]
        for top, left in rng.integers(0, 160, (4, 2)):
            from_array(hu[:, top : top + 96, left : left + 96])
        with pytest.raises(InputError, match="not HU"):
            from_array(hu[0] + rng.integers(300, 3000))
        with pytest.raises(InputError, match="last axis"):
            from_array(hu.transpose(1, 2, 0))
