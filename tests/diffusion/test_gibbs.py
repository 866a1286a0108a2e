"""Noise that is not Gaussian: the likelihoods, and `gibbs` against quadrature."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from diffpost.diffusion.denoisers import CallableDenoiser, Moments
from diffpost.diffusion.exact import BIMODAL_PRIOR, GAUSSIAN_PRIOR, Mixture
from diffpost.diffusion.likelihoods import CustomNoise, Laplace, Poisson, PoissonGaussian, StudentT
from diffpost.diffusion.noise import Purpose, RandomStreams, White
from diffpost.diffusion.samplers.gibbs import MomentAccumulator
from diffpost.diffusion.sampling import GAUSSIAN_SAMPLERS, sample_posterior
from diffpost.errors import InputError, PriorError, SettingError

SPECKLE = CustomNoise(lambda y, x: 20 * ((y / x).log() - y / x), width=0.1)
BOX = CustomNoise(lambda y, x: ((y - x).abs() < 0.15).float().log(), width=0.087)
NOISES = [
    Laplace(0.07),
    StudentT(0.06, 3),
    Poisson(0.02, -0.1),
    PoissonGaussian(0.02, 0.01),
    PoissonGaussian(0.02, 0.05),
]


def make_streams(count=1):
    return RandomStreams(0, Purpose.SIMULATION, [(image,) for image in range(count)])


@pytest.mark.parametrize(
    ("noise", "prior", "y"),
    [
        (Laplace(0.07), BIMODAL_PRIOR, 0.5),
        (Laplace(0.07), GAUSSIAN_PRIOR, 1.0),
        (StudentT(0.06, 3), BIMODAL_PRIOR, 0.5),
        (StudentT(0.06, 3), BIMODAL_PRIOR, 1.0),
        (Poisson(0.02), BIMODAL_PRIOR, 0.5),
        (Poisson(0.1), BIMODAL_PRIOR, 0.0),
        (PoissonGaussian(0.02, 0.05), BIMODAL_PRIOR, 0.7),
        (PoissonGaussian(0.05, 0.02), BIMODAL_PRIOR, 0.5),
        (SPECKLE, BIMODAL_PRIOR, 0.45),
        (BOX, GAUSSIAN_PRIOR, 0.6),
    ],
)
def test_gibbs_against_quadrature(noise, prior, y):
    exact = prior.tabulate(noise.bind_observation(torch.tensor(y, dtype=torch.float64)))
    assert exact.measure_error(sample_posterior(prior, torch.full((1, 1, 200, 200), y), noise, seed=0)) <= 0.05


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_samples_are_exchangeable_with_the_true_image(noise):
    """Truth and sample are exchangeable only if `corrupt`, the likelihood and the sampler all agree."""
    exact = BIMODAL_PRIOR.tabulate()
    clean = exact.compute_quantiles(22_500)[torch.randperm(22_500, generator=torch.Generator().manual_seed(0))]
    clean = clean.float().view(1, 1, 150, 150)
    y = noise.corrupt(clean, make_streams())
    x = sample_posterior(BIMODAL_PRIOR, y, noise, seed=1)
    assert exact.measure_error(x) < 0.03
    assert (y - x).abs().mean() / (y - clean).abs().mean() == pytest.approx(1, rel=0.04)


@pytest.mark.parametrize(
    "noise", [*NOISES, CustomNoise(Laplace(0.1).log_likelihood, 0.14, Laplace(0.1).corrupt)], ids=type
)
def test_convert_units_is_equivariant(noise):
    x, converted = torch.linspace(0.1, 0.9, 400, dtype=torch.float64).view(1, 1, 20, 20), noise.convert_units(400, -160)
    y = noise.corrupt(x, make_streams())
    assert_close(converted.corrupt(400 * x - 160, make_streams()), 400 * y - 160)
    assert converted.estimate_std(400 * y - 160) == pytest.approx(400 * noise.estimate_std(y))
    difference = converted.log_likelihood(400 * y - 160, 400 * x - 160) - noise.log_likelihood(y, x)
    assert difference.std() < 1e-9


@pytest.mark.parametrize("noise", [Poisson(1.0), PoissonGaussian(1.0, 0.5), PoissonGaussian(1.0, 30.0)], ids=str)
def test_high_counts_are_accurate_in_float32(noise):
    y, x = torch.tensor(1e5), 1e5 + torch.linspace(-900, 900, 50)
    assert_close(noise.log_likelihood(y, x).double(), noise.log_likelihood(y.double(), x.double()), atol=0.02, rtol=0)


def test_point_mass_prior_returns_its_value():
    y = torch.linspace(0, 1, 64).view(1, 1, 8, 8)
    assert (sample_posterior(Mixture((1.0,), (0.4,), (0.0,)), y, Laplace(0.1), calls=20) == 0.4).all()


def test_denoiser_input_noise_matches_sigma():
    """A network takes any excess noise for texture, and the chain would amplify it."""
    ratios = []

    def denoise_point_mass(x, sigma):
        ratios.append((x.std() / sigma).item())
        return torch.full_like(x, 0.5)

    sample_posterior(denoise_point_mass, torch.full((1, 1, 100, 100), 1.5), Laplace(0.1), seed=0)
    assert max(ratios) < 1.1
    assert min(ratios[30:]) > 0.9


@pytest.mark.parametrize("scale", [0.008, 0.1, 0.8])
@pytest.mark.parametrize("calls", [10, 33, None])
def test_gibbs_respects_calls_and_sigma_range(scale, calls):
    levels = []
    prior = CallableDenoiser(lambda x, sigma: levels.append(sigma.item()) or GAUSSIAN_PRIOR(x, sigma))
    prior.sigma_range = (0.0025, 0.625)
    sample_posterior(prior, torch.full((1, 1, 1, 3), 0.5), Laplace(scale), calls=calls)
    assert len(levels) <= (calls or 50)
    assert all(0.0025 * (1 - 1e-6) <= level <= 0.625 for level in levels)


def test_sample_is_independent_of_its_batch():
    noise, brightness = Poisson(0.02), torch.tensor([0.2, 0.7]).view(2, 1, 1, 1).expand(2, 1, 9, 7)
    y = noise.corrupt(brightness, make_streams(2))[[0, 1, 1]]
    together = sample_posterior(GAUSSIAN_PRIOR, y, noise, calls=20, seed=make_streams(3))
    assert_close(
        sample_posterior(GAUSSIAN_PRIOR, y[2:], noise, calls=20, seed=RandomStreams(0, Purpose.SIMULATION, [(2,)])),
        together[2:],
    )


class Float64Guard(TorchDispatchMode):
    """Fails if an operation returns a float64 image, which MPS devices cannot store."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-2:] == (7, 9):
            assert result.dtype != torch.float64, function
        return result


@pytest.mark.parametrize(
    "noise", [*NOISES, CustomNoise(Laplace(0.1).log_likelihood, 0.14, Laplace(0.1).corrupt)], ids=type
)
def test_no_float64_image_is_created(noise):
    accumulator = MomentAccumulator()
    with Float64Guard():
        y = noise.corrupt(torch.full((1, 1, 7, 9), 0.5), make_streams())
        sample_posterior(BIMODAL_PRIOR, y, noise, calls=10, accumulator=accumulator)
        assert accumulator.moments().variance.dtype == torch.float32


def test_accumulated_variance_is_accurate_for_a_large_mean():
    means, accumulator = 10 + 1e-3 * make_streams(50).normal(torch.empty(50, 1, 4, 4)), MomentAccumulator()
    for mean in means.split(5):
        accumulator.add(Moments(mean, torch.zeros_like(mean)))
    assert_close(accumulator.moments().variance[0].double(), means.double().var(0, correction=0), rtol=1e-4, atol=0)


def make_gaussian_noise(transform=lambda x: x, std=0.1, width=0.1):
    return CustomNoise(lambda y, x: -(((y - transform(x)) / std) ** 2) / 2, width)


ROW_INDEX = torch.arange(12)[:, None]
INVALID_CUSTOM_NOISES = {
    "row blur": (make_gaussian_noise(lambda x: (x + x.roll(1, -1)) / 2), "other pixels"),
    "weak column blur": (make_gaussian_noise(lambda x: 0.99 * x + 0.01 * x.roll(1, -2)), "other pixels"),
    "shift": (make_gaussian_noise(lambda x: x.roll(2, -1)), "other pixels"),
    "mean removal": (make_gaussian_noise(lambda x: x - x.mean()), "other pixels"),
    "channel mixing": (make_gaussian_noise(lambda x: x.flip(1)), "other pixels"),
    "batch mixing": (make_gaussian_noise(lambda x: x.flip(0)), "other pixels"),
    "mask": (make_gaussian_noise(lambda x: x * (ROW_INDEX != 3)), "nearly constant"),
    "huge variance in one row": (make_gaussian_noise(std=torch.where(ROW_INDEX == 3, 100, 0.1)), "nearly constant"),
    "width too large": (make_gaussian_noise(width=1.0), r"multiply it by about 0\.1"),
    "width too small": (make_gaussian_noise(width=0.02), "multiply it by about [45]"),
    "not a tensor": (CustomNoise(lambda y, x: 0.0, 0.1), "got float"),
}


@pytest.mark.parametrize("name", INVALID_CUSTOM_NOISES)
def test_invalid_custom_noise_is_rejected(name):
    noise, message = INVALID_CUSTOM_NOISES[name]
    with pytest.raises(SettingError, match=message):
        sample_posterior(GAUSSIAN_PRIOR, torch.linspace(0.3, 0.7, 576).view(2, 2, 12, 12), noise)


VALID_CUSTOM_NOISES = {
    "gain": make_gaussian_noise(lambda x: 2 * x, width=0.05),
    "bias": make_gaussian_noise(lambda x: x + 2),
    "level map": make_gaussian_noise(std=0.05 + 0.02 * ROW_INDEX),
    "cauchy": CustomNoise(lambda y, x: -(((y - x) / 0.1) ** 2).log1p(), 0.1),
    "one-sided": CustomNoise(lambda y, x: torch.where(y >= x, (x - y) / 0.1, -math.inf), 0.1),
    "saturation": CustomNoise(lambda y, x: torch.special.log_ndtr((x - y) / 0.1), 0.1),
    "magnitude": make_gaussian_noise(torch.abs),
}


@pytest.mark.parametrize("name", VALID_CUSTOM_NOISES)
def test_valid_custom_noise_is_accepted(name):
    y = torch.linspace(0.3, 0.7, 144).view(1, 1, 12, 12)
    assert sample_posterior(GAUSSIAN_PRIOR, y, VALID_CUSTOM_NOISES[name], calls=10).shape == y.shape


@pytest.mark.parametrize("sampler", GAUSSIAN_SAMPLERS)
def test_gaussian_samplers_refuse_other_noise(sampler):
    with pytest.raises(SettingError, match=f"'{sampler}' cannot handle StudentT noise; choose from gibbs"):
        sample_posterior(GAUSSIAN_PRIOR, torch.ones(1, 1, 2, 2), StudentT(0.1, 3), sampler=sampler)


@pytest.mark.parametrize(
    ("noise", "y", "settings", "error", "message"),
    [
        (Poisson(0.1), -0.1, {}, InputError, "negative counts"),
        (Poisson(0.1), 0.25, {}, InputError, "whole counts"),
        (PoissonGaussian(0.1, 0.01), -0.5, {}, InputError, "negative"),
        (SPECKLE, 0.0, {}, InputError, "rules out"),
        (CustomNoise(lambda y, x: (y - x).sum(), 0.1), 0.5, {}, SettingError, "for each pixel"),
        (Laplace(0.1), 0.5, {"calls": 9}, SettingError, "at least 10 calls"),
        (White(0.1), 0.5, {"sampler": "gibbs"}, SettingError, "Gaussian noise"),
        (Laplace(5.0), 0.5, {}, PriorError, "trained for sigma"),
    ],
)
def test_gibbs_rejects_invalid_arguments(noise, y, settings, error, message):
    prior = CallableDenoiser(GAUSSIAN_PRIOR)
    prior.sigma_range = (0.0025, 0.625)
    with pytest.raises(error, match=message):
        sample_posterior(prior, torch.full((1, 1, 2, 2), y), noise, **settings)


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan])
@pytest.mark.parametrize("make_noise", [Laplace, Poisson, lambda v: StudentT(1, v), lambda v: PoissonGaussian(v, 1)])
def test_settings_must_be_positive(make_noise, value):
    with pytest.raises(SettingError, match="must be positive"):
        make_noise(value)
