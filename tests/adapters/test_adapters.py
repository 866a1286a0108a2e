"""Foreign conventions, each wrapped around an exact denoiser, must reproduce that denoiser."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffpost
from diffpost.adapters import SYMMETRIC, Convention, from_blind, from_ddpm, from_deepinv, from_score, to_deepinv
from diffpost.diffusion.exact import BIMODAL_PRIOR, Mixture, measure_worst_error
from diffpost.diffusion.noise import FREQUENCIES, Correlated, White
from diffpost.diffusion.sampling import generate, sample_posterior
from diffpost.diffusion.schedules import BetaSchedule
from diffpost.errors import PriorError, SettingError

SYMMETRIC_PRIOR = Mixture((0.5, 0.5), (-0.4, 0.2), (0.1, 0.1))  # BIMODAL_PRIOR, from −1 to 1
BETAS = torch.linspace(0.01, 0.15, 400, dtype=torch.float64) ** 2 * 3
X, SIGMA = torch.linspace(0, 1, 2 * 21 * 38).view(2, 1, 21, 38), torch.tensor([0.03, 0.4])


def make_exact_ddpm(predicts):
    log_levels = (1 / (1 - BETAS).cumprod(0) - 1).sqrt().log()

    def model(x_t, t):
        sigma = x_t.new_tensor(np.interp(t, np.arange(len(BETAS)), log_levels)).exp().view(-1, 1, 1, 1)
        signal = (1 + sigma**2).rsqrt()
        clean = SYMMETRIC_PRIOR(x_t / signal, sigma)
        noise = (x_t / signal - clean) / sigma
        return {"epsilon": noise, "sample": clean, "v_prediction": signal * (noise - sigma * clean)}[predicts]

    return from_ddpm(model, BETAS, predicts=predicts)


ADAPTERS = {
    "deepinv": from_deepinv(SYMMETRIC_PRIOR, (0, 2), SYMMETRIC),
    "score": from_score(lambda x, s: (SYMMETRIC_PRIOR(x, s) - x) / s.view(-1, 1, 1, 1) ** 2, (0.01, 2), SYMMETRIC),
    **{predicts: make_exact_ddpm(predicts) for predicts in ("epsilon", "sample", "v_prediction")},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_reproduces_the_denoiser_and_its_posterior(name):
    assert_close(ADAPTERS[name](X, SIGMA), BIMODAL_PRIOR(X, SIGMA))

    def sample(_, y, noise):
        return sample_posterior(ADAPTERS[name], y, noise, seed=0)

    assert measure_worst_error(sample, 100_000, [(BIMODAL_PRIOR, 0.5)]) < 0.03


def test_blind_denoiser_samples_the_posterior():
    def denoise_blind(x):
        level = (x.var() - 0.1**2).clamp(min=0).sqrt()
        return Mixture((1.0,), (0.5,), (0.1,))(x, level.view(1))

    clean, z = 0.1 * torch.randn(2, 1, 1, 300, 300, generator=torch.Generator().manual_seed(0))
    y = 0.5 + clean + z
    x = sample_posterior(from_blind(denoise_blind, (0, 1)), y, White(0.1), seed=0)
    assert (y - x).std() == pytest.approx(0.1, rel=0.05)
    assert x.std() == pytest.approx(0.1, rel=0.05)


def test_ddpm_runs_a_foreign_schedule_in_our_units():
    assert (
        BIMODAL_PRIOR.tabulate().measure_error(generate(ADAPTERS["epsilon"], (1, 1, 150, 150), sampler="ddpm", seed=0))
        < 0.03
    )


@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (16, 16), (33, 17)])
@pytest.mark.parametrize("convention", [Convention(multiple=8), Convention(tile=16)])
def test_model_receives_only_supported_sizes(shape, convention):
    def model(x, sigma):
        assert x.shape[-2:] == (16, 16) if convention.tile else x.shape[-2] % 8 == x.shape[-1] % 8 == 0
        return BIMODAL_PRIOR(x, sigma)

    x = torch.linspace(0, 1, 2 * math.prod(shape)).view(2, 1, *shape)
    assert_close(from_deepinv(model, (0, 1), convention)(x, SIGMA), BIMODAL_PRIOR(x, SIGMA))


def test_colour_model_receives_white_noise_of_level_sigma():
    def model(x, sigma):
        assert_close(x.flatten(2)[0].cov(), sigma**2 * torch.eye(3), atol=1e-3, rtol=0)
        return x

    grey = 0.1 * torch.randn(1, 1, 200, 200, generator=torch.Generator().manual_seed(0))
    assert_close(from_deepinv(model, (0, 1), Convention(channels=3))(grey, torch.tensor([0.1])), grey)


def test_grey_model_receives_single_channels():
    def model(x, sigma):
        assert x.shape[1] == 1
        return BIMODAL_PRIOR(x, sigma)

    x = torch.cat([X, 1 - X, X / 2], 1)
    assert_close(from_deepinv(model, (0, 1), Convention(channels=1))(x, SIGMA), BIMODAL_PRIOR(x, SIGMA))


def test_a_module_is_put_in_evaluation_mode():
    assert_close(from_blind(nn.Dropout(), (0, 1))(X, SIGMA), X)


def test_to_deepinv_accepts_scalar_and_batched_sigma():
    module = to_deepinv(ADAPTERS["deepinv"])
    assert_close(module(X, SIGMA.view(2, 1, 1, 1)), BIMODAL_PRIOR(X, SIGMA))
    assert_close(module(X, sigma=0.1), BIMODAL_PRIOR(X, torch.full((2,), 0.1)))
    with pytest.raises(PriorError, match=r"needs 1\.5"):
        module(X, 1.5)
    with pytest.raises(SettingError, match="one for each"):
        module(X, torch.ones_like(X))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: network,
        lambda network: network.forward,
        lambda network: from_deepinv(network, (0, 1)),
        lambda network: from_score(network, (0, 1)),
        lambda network: from_blind(network, (0, 1)),
        lambda network: from_ddpm(network, BETAS),
    ],
)
def test_to_deepinv_moves_a_wrapped_module(wrap):
    network = nn.Conv2d(1, 1, 1)
    to_deepinv(wrap(network)).to("meta")
    assert network.weight.is_meta


def test_to_deepinv_moves_the_shipped_prior():
    prior = diffpost.load_prior(device="cpu")
    to_deepinv(prior).to("meta")
    assert prior.device.type == "meta"


@pytest.mark.parametrize(
    ("y", "noise", "message"),
    [
        (X.expand(2, 3, -1, -1), White(0.3), "Mixture was trained for sigma 0 to 0.25"),
        (X, White(0.2), "needs 0.346"),
        (X.expand(2, 2, -1, -1), White(0.1), "3 channels or of 1, got 2"),
        (X, Correlated(0.1, FREQUENCIES), "white noise only"),
    ],
)
def test_sampling_rejects_unsupported_input(y, noise, message):
    with pytest.raises(PriorError, match=message):
        sample_posterior(from_deepinv(SYMMETRIC_PRIOR, (0, 0.5), Convention((-1, 1), channels=3)), y, noise)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Convention((1, 0)), "value_range"),
        (lambda: Convention(tile=0), "positive"),
        (lambda: from_score(SYMMETRIC_PRIOR, (1, 0.1)), "sigma_range"),
        (lambda: from_ddpm(SYMMETRIC_PRIOR, BetaSchedule().betas(), predicts="noise"), "predicts"),
        (lambda: from_ddpm(SYMMETRIC_PRIOR, BetaSchedule().sigmas()), "betas"),
    ],
)
def test_adapters_reject_invalid_settings(construct, message):
    with pytest.raises(SettingError, match=message):
        construct()
