"""Volume noise, and the samplers on the exact three-dimensional Gaussian field."""

import pytest
import torch
from torch.testing import assert_close

from diffpost.diffusion.denoisers import Denoiser, Moments
from diffpost.diffusion.exact import GAUSSIAN_PRIOR, GaussianField
from diffpost.diffusion.exact_volume import GaussianVolumeField, measure_volume_std_ratios
from diffpost.diffusion.noise import FREQUENCIES, Correlated, Purpose, RandomStreams, VolumeNoise, White
from diffpost.diffusion.sampling import sample_posterior
from diffpost.errors import PriorError, SettingError

CORRELATED = Correlated(0.1, 0.02 + torch.exp(-((FREQUENCIES / 0.25) ** 2)))


def make_streams(slice_count):
    return RandomStreams(0, Purpose.SIMULATION, [(index,) for index in range(slice_count)])


def compute_matrix(function, shape):
    """Return the matrix of the affine map `function` on tensors of `shape`, in float64."""
    return torch.autograd.functional.jacobian(
        lambda x: function(x.view(shape)).flatten(), torch.zeros(shape).double().flatten()
    )


@pytest.mark.parametrize(
    "noise",
    [
        VolumeNoise(White(0.1)),
        VolumeNoise(White(0.3), 0.5),
        VolumeNoise(CORRELATED, 0.3, slice_levels=torch.linspace(0.6, 1.5, 12)),
        VolumeNoise(CORRELATED, 0.8),
    ],
)
def test_multistep_std_by_slice_frequency_and_region(noise):
    field, streams = GaussianVolumeField(), make_streams(12)
    y = noise.corrupt(field.sample(torch.empty(12, 64, 32, 32), streams), streams)
    ratios = measure_volume_std_ratios(field, sample_posterior(field, y, noise, seed=0), y, noise)
    assert (ratios.by_frequency - 1).abs().max() < 0.05
    assert (ratios.by_region - 1).abs().max() < 0.05


def test_volume_field_matches_dense_linear_algebra():
    field, shape = GaussianVolumeField(corner=0.3), (5, 1, 4, 4)
    noise = VolumeNoise(CORRELATED, 0.6, slice_levels=torch.linspace(0.5, 2, 5))
    root = 0.1 * compute_matrix(noise.colour, shape)
    in_plane = compute_matrix(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * field.compute_power(4, 4)), (4, 4))
    prior_covariance = torch.kron(field.compute_slice_covariance(5), in_plane.contiguous())
    gain = prior_covariance @ (prior_covariance + root @ root.T).inverse()

    y = make_streams(5).normal(torch.empty(shape, dtype=torch.float64))
    mean, variance, _ = field.moments(y, torch.full((5,), 0.1, dtype=torch.float64), noise)
    assert_close(mean.flatten(), 0.5 + gain @ (y.flatten() - 0.5), atol=1e-5, rtol=0)
    assert_close(variance.flatten(), (gain @ root @ root.T).diagonal(), atol=0, rtol=1e-4)

    weights = make_streams(5).normal(y)
    assert noise.compute_sum_variance(weights) == pytest.approx(float((weights.flatten() @ root).square().sum()))


@pytest.mark.parametrize("slice_count", [1, 2, 3, 9])
def test_slice_filter_has_unit_variance_at_the_ends(slice_count):
    root = compute_matrix(VolumeNoise(White(1.0), 0.85).colour, (slice_count, 1, 1, 1))
    assert_close(root.square().sum(1), torch.ones(slice_count, dtype=torch.float64))


def test_crop_and_select_keep_the_level_of_each_pixel():
    level = 1 + make_streams(4).uniform(36).view(4, 1, 6, 6)
    noise = VolumeNoise(Correlated(0.1, CORRELATED.spectrum.expand(4, -1), level), 0.5, 1.0, torch.linspace(1, 2, 4))
    part = noise.select(slice(1, 3)).crop((slice(0, 4), slice(2, 6))).convert_units(400, -160)
    assert_close(part.level, noise.level[1:3, :, :4, 2:])
    assert part.sigma == pytest.approx(40)
    assert part.colour(torch.ones(2, 1, 4, 4)).shape == (2, 1, 4, 4)


class InPlaneDenoiser(Denoiser):
    """A user's subclass that knows nothing of volumes."""

    def moments(self, x, sigma, noise=None):
        assert isinstance(noise, White)
        return Moments(GAUSSIAN_PRIOR(x, sigma))


@pytest.mark.parametrize("denoiser", [InPlaneDenoiser(), GAUSSIAN_PRIOR, lambda x, sigma: GAUSSIAN_PRIOR(x, sigma)])
def test_denoiser_without_context_receives_the_sigma_of_each_slice(denoiser):
    noise = VolumeNoise(White(0.1), 0.5, slice_levels=torch.tensor([0.5, 1.0, 2.0]))
    samples = sample_posterior(denoiser, torch.full((3, 1, 150, 150), 0.7), noise, seed=0)
    for sample, sigma in zip(samples, (0.05, 0.1, 0.2), strict=True):
        assert GAUSSIAN_PRIOR.compute_posterior(0.7, sigma).tabulate().measure_error(sample) < 0.03


@pytest.mark.parametrize("field", [GaussianField(), GaussianVolumeField()])
def test_slab_moments_equal_cropped_moments(field):
    noise = VolumeNoise(CORRELATED, 0.5, slice_levels=torch.linspace(0.5, 2, 6))
    x, sigma = make_streams(6).normal(torch.empty(6, 1, 8, 8)), torch.full((6,), 0.1)
    actual, expected = field.compute_slab_moments(x, sigma, noise, slice(2, 4)), field.moments(x, sigma, noise)
    assert_close(actual.mean, expected.mean[2:4])
    assert_close(actual.variance, expected.variance[2:4])


def test_white_noise_denoiser_rejects_in_plane_correlation():
    with pytest.raises(PriorError, match="white noise only"):
        sample_posterior(GAUSSIAN_PRIOR, torch.zeros(2, 1, 4, 4), VolumeNoise(CORRELATED))


@pytest.mark.parametrize("options", [{"slice_correlation": -0.1}, {"slice_correlation": 0.9}, {"step": 0.0}])
def test_volume_noise_rejects_invalid_parameters(options):
    with pytest.raises(SettingError, match=next(iter(options))):
        VolumeNoise(White(0.1), **options)
