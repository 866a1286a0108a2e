from dataclasses import replace

import numpy as np
import pytest
from dicom_cases import outside_circle
from label_cases import SPACING, ShrinkingDenoiser, make_sphere, write_nifti
from scipy import ndimage

import diffpost
from diffpost import CTNoise, InputError, White
from diffpost.diffusion.exact import Mixture
from diffpost.inference.measurement import RegionAccumulator

DISC = np.hypot(*np.mgrid[-16:16, -16:16]) < 7
GAUSSIAN_PRIOR = ShrinkingDenoiser(40)
FLAT_PRIOR = Mixture((1.0,), (0.5,), (0.0,))  # 40 HU, with certainty: it erases every lesion


def tile_labels(mask, counts):
    """Return a label map with `counts` copies of the 3-D `mask` along each axis."""
    return np.kron(np.arange(1, np.prod(counts) + 1).reshape(counts), mask)


@pytest.mark.filterwarnings("ignore::diffpost.CheckWarning")
def test_white_noise_matches_the_closed_form():
    y, std = np.full((32, 32), 120.0), 40 / DISC.sum() ** 0.5
    region = diffpost.denoise(y, White(40), prior=GAUSSIAN_PRIOR).region(DISC)
    assert region.probability_above(120 + std) == pytest.approx(0.1587, abs=1e-3)
    assert region.denoised == pytest.approx(80, abs=0.01)
    higher_dose = diffpost.denoise(y, White(40), prior=GAUSSIAN_PRIOR, dose_factor=4).region(DISC)
    assert higher_dose.std == pytest.approx(0.75**0.5 * std, rel=2e-3)


@pytest.mark.parametrize("spacing", [SPACING, SPACING[1:]], ids=["stated step", "unknown step"])
def test_interval_matches_the_scatter_under_correlated_slices(spacing):
    noise, labels = (
        CTNoise(40, slice_correlation=0.6),
        tile_labels(make_sphere((5, 14, 14), (2, 7, 7), 4.5) > 0, (6, 9, 9)),
    )
    noisy = diffpost.simulate(40.0 - 30 * (labels > 0), noise, spacing=SPACING, seed=0)
    post = diffpost.denoise(noisy, noise, spacing=spacing, prior=GAUSSIAN_PRIOR)
    accumulator = RegionAccumulator(
        post.scan, noise, None, diffpost.read_labels(labels, post.scan), measures_lesions=False
    )
    for index in accumulator.indices:
        accumulator.add(post.get_slice(index))
    scores = [(answer.mean - 10) / answer.std for answer in map(accumulator.get_mean, accumulator.labels)]
    assert np.std(scores) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("spacing", [SPACING, SPACING[1:]], ids=["stated step", "unknown step"])
def test_blocks_of_any_length_give_the_same_rows(spacing):
    class Group(list):
        def gather(self, _):
            return [accumulator._sums for accumulator in self]

    noise, sphere = CTNoise(30, slice_correlation=0.5), make_sphere((12, 48, 48), (5.5, 24, 22), 7) > 0
    post = diffpost.denoise(
        diffpost.simulate(40.0 + 40 * sphere, noise, spacing=SPACING, seed=0),
        noise,
        spacing=spacing,
        prior=GAUSSIAN_PRIOR,
    )
    labels, group = diffpost.read_labels(sphere, post.scan), Group()
    for block in (range(0), range(4), range(4, 5), range(5, 7), range(7, 12)):
        group.append(RegionAccumulator(post.scan, noise, None, labels))
        for index in block:
            group[-1].add(post.get_slice(index))
    group[0].gather(group)
    assert group[0].get_rows() == [pytest.approx(row) for row in diffpost.measure_regions(post, labels)]


def test_heavy_tails_reach_the_fisher_bound():
    noise = diffpost.StudentT(30, 3)
    noisy = diffpost.simulate(np.full((64, 64), 55.0), noise, seed=0)
    post = diffpost.denoise(noisy, noise, prior=FLAT_PRIOR, calls=10, seed=0)
    region = post.region(np.ones((64, 64), bool))
    assert region.std == pytest.approx(30 * 1.5**0.5 / 64, rel=0.05)
    assert abs(region.mean - 55) < 3 * region.std
    (row,) = diffpost.measure_regions(post, np.pad(DISC, 16), level=0.999)
    assert row["contrast_hu_lower"] < 0 < row["contrast_hu_upper"]
    noise_std, core_count = 30 * 3**0.5, 60
    assert row["contrast_hu_upper"] - row["contrast_hu"] == pytest.approx(3.29 * noise_std / core_count**0.5, rel=0.3)


def test_mask_file_with_one_label_is_aligned(tmp_path):
    mask = make_sphere((4, 32, 32), (1, 10, 20), 3) > 0
    hu = np.where(mask, 90, 20 - 1000 * outside_circle(32, 32)).astype(np.float32)
    post = diffpost.denoise(diffpost.read(write_nifti(tmp_path / "ct.nii", hu)), White(20), prior=GAUSSIAN_PRIOR)
    assert post.region(str(write_nifti(tmp_path / "one.nii.gz", mask * np.uint8(255)))).mean == pytest.approx(90)
    with pytest.raises(InputError, match="expected one label"):
        post.region(write_nifti(tmp_path / "two.nii.gz", mask + np.uint8(1)))
    assert post.region(diffpost.read_labels(tmp_path / "two.nii.gz", post.scan)[2]).mean == pytest.approx(90)


def test_invalid_masks_are_refused():
    hu = np.where(outside_circle(32, 32), -2000, np.random.default_rng(0).normal(40, 30, (2, 32, 32)))
    post = diffpost.denoise(hu, White(30), prior=GAUSSIAN_PRIOR)
    for mask, message in [
        (DISC, "shape"),
        (hu > 1e6, "at least one true"),
        (hu, "only true and false"),
        (hu < 0, "padding in slice 0"),
        (replace(diffpost.read_labels(hu > 0, post.scan)[1], shape=(3, 32, 32)), "read for a scan of shape"),
    ]:
        with pytest.raises(InputError, match=message):
            post.region(mask)


@pytest.mark.parametrize("step", [1.0, 5.0])
def test_contrast_and_volume_are_covered_despite_mask_errors(step):
    spacing, counts, random = (step, 1.0, 1.0), (4, 6, 6), np.random.default_rng(0)
    shape = (int(20 / step) + 4, 30, 30)
    spheres = [
        make_sphere(shape, np.divide(shape, 2) - random.random(3), 6, spacing, 2) for _ in range(np.prod(counts))
    ]
    occupancy = np.reshape(spheres, (*counts, *shape)).transpose(0, 3, 1, 4, 2, 5).reshape(np.multiply(counts, shape))
    post = diffpost.denoise(random.normal(60 - 40 * occupancy, 25), White(25), spacing=spacing, prior=GAUSSIAN_PRIOR)
    mask, cells, is_covered = occupancy > 0.5, tile_labels(np.ones(shape, int), counts), []
    for perturbed in (ndimage.binary_erosion(mask, axes=(1, 2)), mask, ndimage.binary_dilation(mask)):
        for row in diffpost.measure_regions(post, cells * perturbed):
            truths = {"contrast_hu": -40, "true_volume_ml": 4 / 3 * np.pi * 0.6**3}
            is_covered.append([row[f"{name}_lower"] < truth < row[f"{name}_upper"] for name, truth in truths.items()])
    assert np.mean(is_covered, 0) == pytest.approx([0.92, 0.92], abs=0.07)


def test_rows_state_what_cannot_be_measured():
    hu, labels = np.random.default_rng(0).normal(40, 20, (3, 48, 48)), np.zeros((3, 48, 48), int)
    labels[1, 20:28, 20:28], labels[:, 2, :], hu[1, 20:28, 20:28] = 1, 2, 40
    patch, line = diffpost.measure_regions(diffpost.denoise(hu, White(20), prior=GAUSSIAN_PRIOR), labels)
    assert (patch["volume_ml"], patch["true_volume_ml"], line["contrast_hu"]) == (None, None, None)
    assert "no slice step" in patch["note"]
    assert "not significant" in patch["note"]
    assert "edge of the scan" in line["note"]
