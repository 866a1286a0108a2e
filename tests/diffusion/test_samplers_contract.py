"""What holds for every sampler: call limits, sigma ranges, seeds and errors."""

import math

import pytest
import torch
from torch.testing import assert_close

from diffpost.diffusion.denoisers import Denoiser
from diffpost.diffusion.exact import GAUSSIAN_PRIOR, GaussianField
from diffpost.diffusion.noise import FREQUENCIES, Correlated, Purpose, RandomStreams, White
from diffpost.diffusion.sampling import GAUSSIAN_SAMPLERS, PRIOR_SAMPLERS, generate, sample_posterior
from diffpost.diffusion.schedules import BetaSchedule, GeometricSchedule
from diffpost.errors import InputError, PriorError, SettingError

Y = torch.linspace(0.2, 0.8, 2 * 6 * 5).view(2, 1, 6, 5)
CT_RANGE = (0.0025, 0.625)


class RecordingDenoiser(Denoiser):
    """A Gaussian prior that records the levels of its calls."""

    name = "recorder"

    def __init__(self, sigma_range=(0.0, math.inf), schedule=None):
        self.sigma_range, self.schedule, self.levels = sigma_range, schedule, []

    def moments(self, x, sigma, noise=None):
        assert sigma.shape == (len(x),)
        assert not torch.is_grad_enabled()
        self.levels.append(sigma[0].item())
        return GAUSSIAN_PRIOR.moments(x, sigma, noise)

    def has_levels_in_range(self):
        low, high = self.sigma_range
        return low * (1 - 1e-6) <= min(self.levels) and max(self.levels) <= high * (1 + 1e-6)


@pytest.mark.parametrize(("sampler", "calls"), [("multistep", 5), ("sde", 150), ("guided_sde", 150), ("langevin", 831)])
@pytest.mark.parametrize("sigma_range", [(0.0, math.inf), CT_RANGE, (0.01, 124.0)])
def test_default_calls(sampler, calls, sigma_range):
    prior = RecordingDenoiser(sigma_range)
    sample_posterior(prior, Y, White(0.1), sampler=sampler)
    assert len(prior.levels) == calls


@pytest.mark.parametrize("sampler", GAUSSIAN_SAMPLERS)
@pytest.mark.parametrize("sigma", [0.0025, 0.0025 * (1 + 1e-12), 0.00251, 0.0038, 0.01, 0.1, 0.625])
def test_posterior_samplers_respect_calls_and_sigma_range(sampler, sigma):
    for calls in (1, 2, 3, 4, 7, 40):
        prior = RecordingDenoiser(CT_RANGE)
        x = sample_posterior(prior, Y, White(sigma), sampler=sampler, calls=calls, seed=0)
        assert len(prior.levels) <= calls
        assert prior.has_levels_in_range()
        assert (x - Y).abs().max() < 8 * sigma


@pytest.mark.parametrize("settings", [{}, {"sampler": "sde"}, {"sampler": "langevin", "epsilon": 2e-5}], ids=str)
@pytest.mark.parametrize("sigma", [0.0025, 0.0026, 0.0038, 0.005])
def test_posterior_error_near_sigma_min(settings, sigma):
    x = sample_posterior(
        RecordingDenoiser(CT_RANGE), torch.full((1, 1, 200, 200), 0.6), White(sigma), seed=0, **settings
    )
    assert GAUSSIAN_PRIOR.compute_posterior(0.6, sigma).tabulate().measure_error(x) < 0.05


@pytest.mark.parametrize("sampler", PRIOR_SAMPLERS)
@pytest.mark.parametrize("calls", [1, 2, 3, 40])
def test_prior_samplers_respect_calls_and_sigma_range(sampler, calls):
    prior = RecordingDenoiser((0.01, 160.0 if sampler == "ddpm" else 12.0))
    assert generate(prior, Y.shape, sampler=sampler, calls=calls, seed=0).shape == Y.shape
    assert len(prior.levels) <= calls
    assert prior.has_levels_in_range()


@pytest.mark.parametrize(
    ("sampler", "schedule"), [("ddpm", BetaSchedule(50, 1e-3, 0.2)), ("langevin", GeometricSchedule(9, 0.02, 1.3))]
)
@pytest.mark.parametrize("calls", [None, 12])
def test_the_stored_schedule_is_used(sampler, schedule, calls):
    levels = schedule.sigmas()
    prior = RecordingDenoiser((levels.min().item(), levels.max().item()), schedule)
    generate(prior, Y.shape, sampler=sampler, calls=calls)
    assert (
        set(prior.levels) < set(levels.float().tolist()) if calls else set(prior.levels) == set(levels.float().tolist())
    )


@pytest.mark.parametrize("sampler", GAUSSIAN_SAMPLERS)
def test_cached_first_call_gives_identical_samples(sampler):
    uncached, cached = RecordingDenoiser(), RecordingDenoiser()
    first = GAUSSIAN_PRIOR.moments(Y, torch.full((2,), 0.1))
    expected = sample_posterior(uncached, Y, White(0.1), sampler=sampler, calls=6, seed=0)
    assert torch.equal(sample_posterior(cached, Y, White(0.1), sampler=sampler, calls=6, seed=0, first=first), expected)
    assert len(uncached.levels) - len(cached.levels) == (sampler != "langevin")
    assert torch.equal(first.mean, GAUSSIAN_PRIOR(Y, torch.full((2,), 0.1)))


@pytest.mark.parametrize("sampler", GAUSSIAN_SAMPLERS)
def test_sample_depends_only_on_its_own_stream(sampler):
    y, noise = Y.double(), Correlated(0.1, torch.exp(-5 * FREQUENCIES))

    def sample(y, seed):
        return sample_posterior(GaussianField(), y, noise, sampler=sampler, calls=6, seed=seed)

    both = sample(y, RandomStreams(3, Purpose.POSTERIOR_SAMPLE, [(0, 0), (7, 1)]))
    assert_close(sample(y[1:], RandomStreams(3, Purpose.POSTERIOR_SAMPLE, [(7, 1)])), both[1:])
    assert both.dtype == y.dtype
    assert torch.equal(y, Y.double())
    assert not torch.equal(sample(y, None), sample(y, None))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sampler": "heun"}, SettingError, "'heun'.*choose from multistep"),
        ({"sampler": "ddpm"}, SettingError, "'ddpm' cannot sample a posterior"),
        ({"epsilon": 1e-6}, SettingError, "'multistep' has no option 'epsilon'"),
        ({"sampler": "langevin", "epsilon": 1.0}, SettingError, "epsilon"),
        ({"sampler": "langevin", "steps": 0}, SettingError, "steps"),
        ({"calls": 0}, SettingError, "calls"),
        ({"calls": 10**30}, SettingError, "calls must be an integer from 1 to 100,000"),
        ({"sampler": "langevin", "steps": 10**30}, SettingError, "steps must be an integer"),
        ({"sampler": "langevin", "steps": 1.5}, SettingError, "steps must be an integer"),
        *(({"seed": seed}, SettingError, "seed must be an integer") for seed in (-1, 2**64, 10**30, 0.5, "0")),
        ({"calls": 2.5}, SettingError, "calls"),
        ({"seed": RandomStreams(0, Purpose.POSTERIOR_SAMPLE, [(0,)])}, SettingError, "1 streams for 2 images"),
        ({"noise": 0.1}, SettingError, "White"),
        ({"noise": White(0.7)}, PriorError, "recorder was trained for sigma 0.0025 to 0.625"),
        ({"noise": White(0.002)}, PriorError, "needs 0.002"),
        ({"noise": Correlated(0.1, FREQUENCIES), "denoiser": lambda x, s: x}, PriorError, "white noise only"),
        ({"denoiser": lambda x, sigma: x[0]}, PriorError, "shaped like its input"),
        ({"denoiser": lambda x, sigma: x * math.nan}, PriorError, "not finite"),
        ({"y": Y[0]}, InputError, "shape"),
        ({"y": Y.long()}, InputError, "floating-point"),
        ({"y": Y.numpy()}, InputError, "ndarray"),
        ({"y": Y / 0}, InputError, "not finite"),
    ],
)
def test_sample_posterior_rejects_invalid_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sample_posterior(**{"denoiser": RecordingDenoiser(CT_RANGE), "y": Y, "noise": White(0.1)} | change)


def test_streams_of_different_purposes_are_uncorrelated():
    like = torch.empty(1, 1, 100, 100)
    draws = torch.cat([RandomStreams(0, purpose, [(0,)]).normal(like) for purpose in Purpose])
    assert torch.corrcoef(draws.flatten(1)).triu(1).abs().max() < 0.04


def test_simulation_posterior_sample_and_generation_are_independent_with_equal_seeds():
    zeros = torch.zeros(1, 1, 100, 100)
    added = White(0.1).corrupt(zeros, RandomStreams(0, Purpose.SIMULATION, [(0,)]))
    sample = sample_posterior(GAUSSIAN_PRIOR, zeros, White(0.1), seed=0)
    generated = generate(GAUSSIAN_PRIOR, zeros.shape, calls=1, seed=0)
    assert torch.corrcoef(torch.cat([added, sample, generated]).flatten(1)).triu(1).abs().max() < 0.04


def test_largest_seed_is_accepted():
    assert sample_posterior(GAUSSIAN_PRIOR, Y, White(0.1), seed=2**64 - 1).shape == Y.shape


@pytest.mark.parametrize("sampler", PRIOR_SAMPLERS)
def test_generate_rejects_a_narrow_sigma_range(sampler):
    with pytest.raises(PriorError, match="recorder was trained for"):
        generate(RecordingDenoiser(CT_RANGE), Y.shape, sampler=sampler)


@pytest.mark.parametrize(
    "change",
    [
        {"sampler": "guided_sde"},
        *({"shape": shape} for shape in (8, (8, 8), (1, 1, 8.0, 8), (1, 1, 0, 8), (10**30, 1, 8, 8), (10**6, 1, 1, 1))),
        {"shape": (1, 1, 10**5, 10**5)},
        {"calls": 10**30},
        {"seed": 2**64},
        {"centre": math.nan},
        {"sampler": "sde", "correctors": 10**30},
        {"sampler": "ddpm", "variance": "small"},
        {"sampler": "sde", "rate": 0},
    ],
)
def test_generate_rejects_invalid_arguments(change):
    with pytest.raises(SettingError, match=list(change)[-1]):
        generate(**{"denoiser": GAUSSIAN_PRIOR, "shape": Y.shape} | change)
