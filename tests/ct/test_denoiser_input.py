import numpy as np
import pytest
import torch

from diffpost import CTNoise, White
from diffpost.ct.denoiser_input import prepare_denoiser_input, prepare_slab_input
from diffpost.ct.dose import make_dose_bridge
from diffpost.diffusion.denoisers import Moments
from diffpost.volume.scan import Slice

CPU = torch.device("cpu")
NOISE = CTNoise(30, profile=(0.5, 0.8, 1.0, 1.5), slice_correlation=0.4)


@pytest.fixture(scope="module")
def slices():
    radius = np.hypot(*(np.indices((64, 64)) - 31.5))
    padding = radius > 32
    images = [np.where(radius < 20 + 3 * index, 40, -1000) for index in range(4)]
    return [Slice(np.where(padding, -2048, hu).astype(np.float32), padding, (4.0, 4.0)) for hu in images]


@pytest.mark.parametrize("noise", [NOISE, White(30), CTNoise(30, None, 0, 0, profile=NOISE.profile)], ids=str)
def test_slab_matches_single_slices(slices, noise):
    y, slab_noise = prepare_slab_input(slices[1:], noise, range(1, 4), None, CPU)
    white = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    for offset, index in enumerate(range(1, 4)):
        single_y, single_noise = prepare_denoiser_input(slices[index], noise, index, CPU)
        torch.testing.assert_close(y[offset], single_y[0])
        expected = single_noise.sigma * single_noise.colour(white[offset : offset + 1])[0]
        torch.testing.assert_close(slab_noise.sigma * slab_noise.colour(white)[offset], expected)


def test_slab_noise_has_scan_sigma_and_slice_correlation(slices):
    _, noise = prepare_slab_input(slices[:2], NOISE, range(2), 2.5, CPU)
    assert (noise.sigma, noise.slice_correlation, noise.step) == (30 / 400, 0.4, 2.5)


def test_box_equals_crop_of_full_slab(slices):
    box = np.s_[0:20, 10:50]
    y, noise = prepare_slab_input(slices, NOISE, range(4), 2.5, CPU)
    cropped_y, cropped_noise = prepare_slab_input(slices, NOISE, range(4), 2.5, CPU, box)
    torch.testing.assert_close(cropped_y, y[..., *box])
    torch.testing.assert_close(cropped_noise.level, noise.level[..., *box])


def test_slab_dose_bridge_matches_single_slices(slices):
    y, slab_noise = prepare_slab_input(slices, NOISE, range(4), 2.5, CPU)
    clean = Moments(y + 0.1, torch.full_like(y, 1e-3))
    actual = make_dose_bridge(slab_noise, 2, 15 / 400).moments(clean, y)
    for index, ct_slice in enumerate(slices):
        single_y, noise = prepare_denoiser_input(ct_slice, NOISE, index, CPU)
        expected = make_dose_bridge(noise, 2, 15 / 400).moments(Moments(single_y + 0.1, clean.variance[:1]), single_y)
        torch.testing.assert_close(actual.mean[index], expected.mean[0])
        torch.testing.assert_close(actual.variance[index], expected.variance[0])
