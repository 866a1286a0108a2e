"""Each sampler against an exact distribution."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from diffpost.diffusion.exact import (
    BIMODAL_PRIOR,
    GAUSSIAN_PRIOR,
    STANDARD_NOISE,
    GaussianField,
    Mixture,
    measure_std_ratios,
    measure_worst_error,
)
from diffpost.diffusion.noise import FREQUENCIES, Correlated, Purpose, RandomStreams, White
from diffpost.diffusion.samplers.multistep import sample_multistep
from diffpost.diffusion.sampling import generate, sample_posterior
from diffpost.diffusion.schedules import GeometricSchedule

CORRELATED_NOISE = Correlated(0.1, 0.02 + torch.exp(-((FREQUENCIES / 0.25) ** 2)))
BOTH_NOISES = pytest.mark.parametrize("noise", [STANDARD_NOISE, CORRELATED_NOISE], ids=["white", "correlated"])


def make_sampler(**settings):
    """Return a sampler that receives the prior only as a function of (x, sigma)."""
    return lambda prior, y, noise: sample_posterior(lambda x, sigma: prior(x, sigma), y, noise, seed=0, **settings)


@pytest.mark.parametrize(("calls", "bound"), [(None, 0.03), (5, 0.03), (10, 0.01)])
def test_multistep_error_on_standard_cases(calls, bound):
    assert measure_worst_error(make_sampler(calls=calls), 1_000_000 if calls else 100_000) <= bound


@pytest.mark.parametrize("std", [0.025, 0.05, 0.2, 0.4])
@pytest.mark.parametrize(("calls", "bound"), [(5, 0.03), (10, 0.015)])
def test_multistep_error_on_held_out_priors(std, calls, bound):
    trimodal = Mixture((0.2, 0.5, 0.3), (0.2, 0.45, 0.8), (std, 1.2 * std, std))
    cases = [(Mixture((1.0,), (0.4,), (std,)), 0.7), (trimodal, 0.3), (trimodal, 0.65)]
    assert measure_worst_error(make_sampler(calls=calls), 200_000, cases) <= bound


def test_multistep_error_on_narrow_prior():
    assert measure_worst_error(make_sampler(), 100_000, [(Mixture((1.0,), (0.5,), (0.01,)), 0.6)]) <= 0.03


def test_multistep_converges():
    errors = [measure_worst_error(make_sampler(calls=n), 100_000, [(BIMODAL_PRIOR, 0.5)]) for n in (1, 2, 3, 5, 20)]
    assert errors == sorted(errors, reverse=True)
    assert measure_worst_error(make_sampler(calls=300), 100_000, [(BIMODAL_PRIOR, 0.5)]) < 0.008


def compute_reference_multistep(denoise, y, sigma, z, calls):
    """Return the multistep sample in NumPy, formula by formula as its chapter states them."""
    last = 3.5 * (calls - 1)
    pivot = max(2, last / 50)
    lam = pivot * np.tan(np.linspace(0, np.arctan((last / pivot) ** (1 / 1.5)), calls)) ** 1.5
    h, c = np.diff(lam), np.geomspace(min(2 / last, 0.5), 2.7, 64)
    root = np.sqrt(1 + np.outer(lam, c) ** 2)
    g, g_bar = np.outer(lam, c**2) / root, np.diff(root, axis=0) / h[:, None]

    def integrate(eta, call):
        d = [0 * eta]
        for j in range(calls - 1):
            if j:
                a = (g_bar[j] - g[j]) @ (g[j] - g[j - 1]) / np.sum((g[j] - g[j - 1]) ** 2)
                predicted = eta + h[j] * (d[j] + a * (d[j] - d[j - 1]))
            else:
                predicted = min(np.hypot(1, 1.65 * lam[1]), 1.25) * eta
            d.append(call(lam[j + 1], predicted))
            b = (g_bar[j] - g[j + 1]) @ (g[j + 1] - g[j]) / np.sum((g[j + 1] - g[j]) ** 2)
            eta = eta + h[j] * (d[j + 1] + b * (d[j + 1] - d[j]))
        return np.array(d)

    narrow = c[c <= 1]
    u = integrate(np.ones_like(narrow), lambda node, eta: node * narrow**2 * eta / (1 + (node * narrow) ** 2)) / narrow
    basis, ridge = u[:-1] - u[-1], 1e-6 * (calls - 1) * len(narrow) * np.sqrt((1 + last**2) / (1 + lam[:-1] ** 2))
    w = np.linalg.solve(basis @ basis.T + np.diag(ridge), basis @ (1 - u[-1]))
    m = denoise(y, sigma)
    d = integrate(
        sigma * z,
        lambda node, eta: denoise((y + node**2 * m + node * eta) / (1 + node**2), sigma / np.hypot(1, node)) - m,
    )
    return m + np.append(w, 1 - w.sum()) @ d


@pytest.mark.parametrize("calls", [2, 5, 40])
def test_multistep_matches_the_formulas_of_its_chapter(calls):
    def denoise(x, sigma):
        return (
            BIMODAL_PRIOR(torch.tensor(x).view(1, 1, 1, -1), torch.tensor([sigma], dtype=torch.float64))
            .flatten()
            .numpy()
        )

    y = torch.linspace(0.2, 0.8, 50, dtype=torch.float64).view(1, 1, 1, -1)
    z = RandomStreams(0, Purpose.POSTERIOR_SAMPLE, [(0,)]).normal(y)
    expected = compute_reference_multistep(denoise, y.flatten().numpy(), 0.1, z.flatten().numpy(), calls)
    actual = sample_multistep(
        BIMODAL_PRIOR, y, White(0.1), RandomStreams(0, Purpose.POSTERIOR_SAMPLE, [(0,)]), calls=calls
    )
    assert_close(actual.flatten().numpy(), expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("calls", [1, 2, 5, 100])
@pytest.mark.parametrize("sampler", ["multistep", "sde"])
def test_point_mass_prior_returns_its_value(sampler, calls):
    y = torch.linspace(0, 1, 64).view(1, 1, 8, 8)
    assert (make_sampler(sampler=sampler, calls=calls)(Mixture((1.0,), (0.4,), (0.0,)), y, STANDARD_NOISE) == 0.4).all()


@pytest.mark.parametrize("calls", [5, 10, 100])
def test_multistep_does_not_amplify_errors_of_the_denoiser(calls):
    generator, y = torch.Generator().manual_seed(0), torch.full((1, 1, 100, 100), 0.5)

    def denoise_with_error(x, sigma):
        return GAUSSIAN_PRIOR(x, sigma) + 0.05 * sigma * torch.randn(x.shape, generator=generator)

    exact, perturbed = (
        sample_posterior(d, y, STANDARD_NOISE, calls=calls, seed=0) for d in (GAUSSIAN_PRIOR, denoise_with_error)
    )
    assert (perturbed - exact).std() < 0.05 * STANDARD_NOISE.sigma  # Less than the error of the first call alone


def measure_field_ratios(noise, image_count, **settings):
    field, streams = GaussianField(), RandomStreams(0, Purpose.SIMULATION, [(image,) for image in range(image_count)])
    y = noise.corrupt(field.sample(torch.empty(image_count, 1, 64, 64), streams), streams)
    return measure_std_ratios(field, sample_posterior(field, y, noise, seed=1, **settings), y, noise)


@BOTH_NOISES
@pytest.mark.parametrize("sampler", ["multistep", "sde"])
def test_field_std_by_frequency_and_region(noise, sampler):
    assert (torch.cat(measure_field_ratios(noise, 64, sampler=sampler)) - 1).abs().max() < 0.05


@BOTH_NOISES
def test_langevin_region_mean_std(noise):
    """Its samples keep the noise of the lowest level, which dominates the finest frequencies but not regions."""
    assert (measure_field_ratios(noise, 16, sampler="langevin", epsilon=1e-5).by_region - 1).abs().max() < 0.1


def test_sde_error_on_standard_cases():
    assert measure_worst_error(make_sampler(sampler="sde")) < 0.03


def test_guided_sde_matches_its_closed_form_and_not_the_posterior():
    x = make_sampler(sampler="guided_sde")(GAUSSIAN_PRIOR, torch.full((1, 1, 300, 300), 0.7), STANDARD_NOISE)
    assert x.var() / 0.1**2 == pytest.approx(3 - 4 * math.log(2), rel=0.02)
    assert (x.mean() - 0.5) / 0.2 == pytest.approx(math.log(2), rel=0.01)


def test_langevin_error_depends_on_step_size():
    assert measure_worst_error(make_sampler(sampler="langevin"), 40_000) == pytest.approx(0.36, abs=0.02)
    assert measure_worst_error(make_sampler(sampler="langevin", epsilon=2e-5), 20_000) < 0.05


@pytest.mark.parametrize("relative_offset", [0, 1e-15, 1e-9, 1e-4])
def test_langevin_is_stable_when_sigma_is_near_a_schedule_level(relative_offset):
    sigma = GeometricSchedule(0.1).sigmas()[1].item() * (1 + relative_offset)
    x = make_sampler(sampler="langevin", epsilon=2e-5)(GAUSSIAN_PRIOR, torch.full((1, 1, 64, 64), 0.5), White(sigma))
    assert GAUSSIAN_PRIOR.compute_posterior(0.5, sigma).tabulate().measure_error(x) < 0.06


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        ("ddpm", {"variance": "beta"}),
        ("ddpm", {"variance": "posterior"}),
        ("sde", {}),
        ("sde", {"correctors": 1}),
        ("langevin", {}),
        ("multistep", {}),
    ],
)
def test_generated_samples_match_the_prior(sampler, options):
    x = generate(BIMODAL_PRIOR, (20, 1, 32, 32), sampler=sampler, seed=0, **options)
    assert BIMODAL_PRIOR.tabulate().measure_error(x) < 0.03


@pytest.mark.parametrize("sampler", ["multistep", "sde"])
def test_generation_preserves_image_mean_with_low_sigma_max(sampler):
    class LowFrequencyField(GaussianField):
        """Images whose overall brightness varies by 0.16, which is as much as noise of level 10 can hide."""

        sigma_range = (0.01, 10.0)

    brightness = generate(LowFrequencyField(0.5, 5.0, 0.003), (100, 1, 32, 32), sampler=sampler, calls=60, seed=0).mean(
        (1, 2, 3)
    )
    assert brightness.mean() == pytest.approx(0.5, abs=0.05)
    assert brightness.std() == pytest.approx(5 / 32, rel=0.2)
