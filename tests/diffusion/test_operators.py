"""Posterior samples with a linear operator, against closed forms."""

import math

import pytest
import torch
from torch.testing import assert_close

import diffpost
from diffpost.ct.physics import forward_project
from diffpost.diffusion.denoisers import CallableDenoiser
from diffpost.diffusion.exact import BIMODAL_PRIOR, GAUSSIAN_PRIOR, GaussianField, Mixture, apply_fourier_filter
from diffpost.diffusion.likelihoods import Laplace
from diffpost.diffusion.noise import FREQUENCIES, Correlated, Purpose, RandomStreams, White
from diffpost.diffusion.operators import Blur, Downsample, Mask, Projection
from diffpost.diffusion.sampling import sample_posterior
from diffpost.errors import InputError, PriorError, SettingError

SIDE = 12
ROWS, COLUMNS = torch.arange(SIDE)[:, None], torch.arange(SIDE)
HOLE = Mask(((ROWS - 5.5).abs() > 3) | ((COLUMNS - 5.5).abs() > 3))
OPERATORS = {
    "scattered mask": (Mask((5 * ROWS + 3 * COLUMNS) % 7 < 3), 0.1),
    "hole": (HOLE, 0.02),
    "blur": (Blur(1.5), 0.02),
    "downsample": (Downsample(2), 0.05),
    "projection": (Projection(5), 0.1),
    "differences": (lambda x: x.diff(dim=-1).flatten(1), 0.05),
}


class NoiselessFirstStreams(RandomStreams):
    """Gives the first image no noise. With a Gaussian prior the sampler is linear, so that image is its exact mean."""

    def normal(self, like):
        values = super().normal(like)
        values[0] = 0
        return values


class LimitedField(GaussianField):
    """A field with the range of σ of a trained prior."""

    sigma_range = (0.0025, 0.625)


def sample_with_mean(prior, y, sigma, operator, sample_count):
    """Return the mean of the sampler, and the deviations of `sample_count` samples from it."""
    streams = NoiselessFirstStreams(0, Purpose.POSTERIOR_SAMPLE, [(index,) for index in range(sample_count + 1)])
    ys, shape = y.expand(sample_count + 1, *y.shape[1:]), (sample_count + 1, 1, SIDE, SIDE)
    samples = sample_posterior(prior, ys, White(sigma), operator=operator, shape=shape, seed=streams).flatten(1)
    return samples[0], samples[1:] - samples[0]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("prior", [GAUSSIAN_PRIOR, LimitedField()], ids=["pixels", "field"])
def test_gaussian_posterior_matches_the_closed_form(name, prior):
    (operator, sigma), basis = OPERATORS[name], torch.eye(SIDE**2).view(-1, 1, SIDE, SIDE)
    power = torch.tensor(0.1**2) if prior is GAUSSIAN_PRIOR else prior.compute_power(SIDE, SIDE)
    covariance, matrix = apply_fourier_filter(basis, power).flatten(1).double(), operator(basis).flatten(1).T.double()
    streams = RandomStreams(0, Purpose.SIMULATION, [(0,)])
    y = White(sigma).corrupt(operator(0.5 + apply_fourier_filter(streams.normal(basis[:1]), power.sqrt())), streams)
    gain = covariance @ matrix.T @ (matrix @ covariance @ matrix.T + sigma**2 * torch.eye(len(matrix))).inverse()
    expected_mean = 0.5 + gain @ (y.flatten() - 0.5 * matrix.sum(1))
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance - gain @ matrix @ covariance)

    mean, deviations = sample_with_mean(prior, y, sigma, operator, 64)
    assert (mean - expected_mean).square().mean().sqrt() < 0.05 * covariance[0, 0].sqrt()
    for whitened in (deviations.double() @ eigenvectors / eigenvalues.sqrt()).chunk(2, 1):  # Narrow, then wide modes
        assert whitened.square().mean().sqrt() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("mean", "std"), [(0.0, 30.0), (-500.0, 200.0), (0.02, 0.002)])
def test_priors_in_other_units(mean, std):
    observed = torch.arange(200) < 100
    y, prior = (mean + std * observed.expand(1, 1, 50, -1)) * observed, Mixture((1.0,), (mean,), (std,))
    x = (sample_posterior(prior, y, White(std), operator=Mask(observed), seed=0) - mean) / std
    assert_close((x[..., observed].mean().item(), x[..., ~observed].mean().item()), (0.5, 0.0), atol=0.05, rtol=0)
    assert_close((x[..., observed].std().item(), x[..., ~observed].std().item()), (0.5**0.5, 1.0), atol=0, rtol=0.05)


def test_mixture_posterior_under_averaging():
    """Given their mean, four pixels are a mixture of 16 Gaussians: one for each assignment of modes."""
    mode_means = torch.cartesian_prod(*[torch.tensor([0.3, 0.6])] * 4)
    data_variance, residuals = 0.05**2 / 4 + 0.05**2, 0.5 - mode_means.mean(1)
    weights, gain = (-(residuals**2) / (2 * data_variance)).softmax(0), 0.05**2 / 4 / data_variance
    stds = (0.05 * math.sqrt(1 - gain / 4),) * 16
    expected = Mixture(tuple(weights.tolist()), tuple((mode_means[:, 0] + gain * residuals).tolist()), stds)
    y = torch.full((1, 1, 70, 70), 0.5)
    x = sample_posterior(BIMODAL_PRIOR, y, White(0.05), operator=Downsample(2), shape=(1, 1, 140, 140), seed=0)
    assert expected.tabulate().measure_error(x) < 0.05


def test_sample_is_independent_of_its_batch():
    y = Blur(1.0)(torch.stack([ROWS / SIDE + 0 * COLUMNS, 5.0 * (ROWS > COLUMNS)])[:, None]).double()

    def sample(indices):
        streams = RandomStreams(0, Purpose.POSTERIOR_SAMPLE, [(index,) for index in indices])
        return sample_posterior(GaussianField(), y[indices], White(0.05), operator=Blur(1.0), calls=30, seed=streams)

    assert_close(sample([0, 1])[:1], sample([0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("sigma", [1e-7, 0.02, 10.0])
@pytest.mark.parametrize("calls", [30, None])
def test_calls_and_sigma_range_are_respected(sigma, calls):
    levels = []
    prior = CallableDenoiser(lambda x, level: levels.append(level.item()) or GAUSSIAN_PRIOR(x, level))
    prior.sigma_range = (0.0025, 0.625)
    y = Projection(5)(torch.full((1, 1, SIDE, SIDE), 0.5))
    x = sample_posterior(prior, y, White(sigma), operator=Projection(5), shape=(1, 1, SIDE, SIDE), calls=calls, seed=0)
    assert (x - 0.5).abs().max() < 0.5
    assert len(levels) <= (calls or 200)
    assert all(0.0025 * (1 - 1e-6) <= level <= 0.625 for level in levels)


class NoisyPhysics(torch.nn.Module):
    """The interface of a deepinv physics object: calling it adds noise, and `A` does not."""

    def A(self, x):
        return HOLE(x)

    def forward(self, x):
        return self.A(x) + torch.randn_like(x)


def test_physics_object_uses_its_noiseless_method_also_in_inference_mode():
    y = HOLE(torch.full((1, 1, SIDE, SIDE), 0.5))
    expected = sample_posterior(GAUSSIAN_PRIOR, y, White(0.1), operator=HOLE, calls=30, seed=0)
    with torch.inference_mode():
        actual = sample_posterior(GAUSSIAN_PRIOR, y.clone(), White(0.1), operator=NoisyPhysics(), calls=30, seed=0)
    assert torch.equal(actual, expected)


def test_projection_has_the_geometry_of_the_ct_simulation():
    image = Blur(3.0)(torch.zeros(1, 1, 40, 56).index_put((*torch.tensor([[0], [0], [14], [35]]),), torch.ones(1)))
    expected = forward_project(image[0, 0], 1.0, 9)
    assert_close(Projection(9)(image)[0, 0], expected, atol=0.02 * expected.max(), rtol=0)


def test_prior_with_a_low_sigma_max_cannot_fill_a_hole():
    prior = CallableDenoiser(GaussianField())
    prior.sigma_range = (0.001, 0.02)
    with pytest.raises(PriorError, match=r"cannot fill in.*sigma range ends at 0\.02"):
        sample_posterior(prior, torch.zeros(1, 1, SIDE, SIDE), White(0.01), operator=HOLE)


def test_shipped_prior_fills_a_small_hole_and_rejects_a_large_one():
    prior, noise = diffpost.load_prior(device="cpu"), White(0.02)
    small, large = (Mask(torch.nn.functional.pad(torch.zeros(side, side), (8,) * 4, value=1)) for side in (12, 112))
    x = sample_posterior(prior, 0.5 * small.observed[None, None], noise, operator=small, calls=100, seed=0)
    assert 400 * (x - 0.5).square().mean().sqrt() < 30  # HU
    with pytest.raises(PriorError, match="cannot fill in"):
        sample_posterior(prior, 0.5 * large.observed[None, None], noise, operator=large)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(
            ({"operator": operator}, SettingError, "must be linear")
            for operator in (
                torch.abs,
                torch.tanh,
                lambda x: x + 0.001,
                lambda x: x + 1e-4 * x**2,
                lambda x: x.clamp(-1024, 3071),
                lambda x: (255 * x).round() / 255,
                lambda x: x + 0.01 * torch.randn_like(x),
                lambda x: torch.nn.functional.max_pool2d(x, 3, 1, 1),
                torch.log,
            )
        ),
        ({"operator": lambda x: torch.from_numpy(x.numpy())}, SettingError, "differentiable"),
        ({"operator": lambda x: x + x.detach()}, SettingError, "transpose"),
        ({"operator": lambda x: x - x.mean(0)}, SettingError, "each image of the batch separately"),
        ({"operator": lambda x: 0 * x}, SettingError, "operator is zero"),
        ({"operator": torch.fft.fft2}, SettingError, "complex64"),
        ({"operator": torch.eye(4)}, SettingError, "operator failed"),
        ({"operator": Mask(torch.ones(5, 5))}, SettingError, "operator failed"),
        ({"operator": Downsample(2)}, SettingError, r"must map shape=\[2, 1, 12, 12\]"),
        ({"shape": (1, 1, SIDE, SIDE)}, SettingError, "batch size of y"),
        ({"shape": (2, 1, 10**6, 10**6)}, SettingError, "shape must have at most"),
        ({"operator": None, "shape": (2, 1, SIDE, SIDE)}, SettingError, "shape requires an operator"),
        ({"operator": Projection(10**7)}, SettingError, "views must be at most"),
        ({"noise": Laplace(0.1)}, SettingError, "must be White"),
        ({"noise": Correlated(0.1, FREQUENCIES)}, SettingError, "must be White"),
        ({"sampler": "multistep"}, SettingError, "cannot handle an operator"),
        ({"calls": 5}, SettingError, "at least 30"),
        ({"y": torch.full((2, 1, SIDE, SIDE), math.nan)}, InputError, "not finite"),
        ({"denoiser": lambda x, sigma: x * math.nan}, PriorError, "not finite"),
    ],
)
def test_invalid_arguments_are_rejected(change, error, message):
    arguments = {"denoiser": GAUSSIAN_PRIOR, "y": torch.ones(2, 1, SIDE, SIDE), "noise": White(0.1), "operator": HOLE}
    with pytest.raises(error, match=message):
        sample_posterior(**arguments | change)
