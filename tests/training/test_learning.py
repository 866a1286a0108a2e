"""`train_prior` on Gaussian fields, whose exact denoisers are known."""

import numpy as np
import torch

from diffpost.diffusion.exact import GaussianField
from diffpost.diffusion.noise import Purpose, RandomStreams, VolumeNoise, White
from diffpost.priors.storage import load_prior
from diffpost.training.settings import make_settings
from diffpost.volume.units import to_hu
from diffpost.workflows.train import train_prior

SIDE, INTERIOR = 64, (..., slice(6, -6), slice(6, -6))
TOLERANCE = 0.1  # RMS error of the predicted noise, as for the other objectives


def sample_images(field, count, seed):
    streams = RandomStreams(seed, Purpose.TRAINING, ((index,) for index in range(count)))
    return field.sample(torch.empty(count, 1, SIDE, SIDE), streams)


def train_on_images(images, directory, context_radius, data, **arrays):
    directory.mkdir()
    np.savez(directory / "scan.npz", hu=to_hu(images[:, 0]).numpy(), **arrays)
    settings = make_settings(
        "tiny",
        network={"context_radius": context_radius},
        data={"patch": 20, "warp": 0, "contrast": 0, "lesions": 0} | data,
        sigma_min=0.05,
        sigma_max=0.6,
        steps=500,
        batch=12,
        learning_rate=6e-3,
        checkpoint_every=500,
    )
    train_prior(directory / "scan.npz", directory / "run", settings)
    return load_prior(directory / "run", "cpu", torch.float32)


def measure_error(actual, expected, sigma):
    return float((actual - expected)[INTERIOR].square().mean().sqrt()) / sigma


def test_volume_prior_matches_exact_denoiser_of_correlated_slices(tmp_path):
    field, correlation, sigma = GaussianField(), 0.9, 0.2

    def sample_volume(count, seed):
        volume = sample_images(field, count, seed) - field.mean
        for index in range(1, count):
            volume[index] = correlation * volume[index - 1] + (1 - correlation**2) ** 0.5 * volume[index]
        return field.mean + volume

    prior = train_on_images(sample_volume(120, 0), tmp_path / "data", 1, {"max_noise": None}, step=1.0)
    torch.manual_seed(0)
    noisy = sample_volume(3, 1) + sigma * torch.randn(3, 1, SIDE, SIDE)
    lags = (torch.arange(3)[:, None] - torch.arange(3)).abs()
    covariance = field.compute_power(SIDE, SIDE)[..., None, None] * correlation**lags
    gains = torch.linalg.solve(covariance + sigma**2 * torch.eye(3), covariance)[..., 1]
    spectra = torch.fft.rfft2(noisy[:, 0] - field.mean).movedim(0, -1)
    expected = field.mean + torch.fft.irfft2((gains * spectra).sum(-1))
    sigmas = torch.full((3,), sigma)

    assert measure_error(field(noisy, sigmas)[1], expected, sigma) > 1.5 * TOLERANCE
    assert measure_error(prior(noisy, sigmas, VolumeNoise(White(sigma), step=1.0))[1], expected, sigma) < TOLERANCE
    assert measure_error(prior(noisy, sigmas), field(noisy, sigmas), sigma) < TOLERANCE


def test_prior_trained_on_noisy_scans_matches_noise_free_denoiser(tmp_path):
    field, scan_noise = GaussianField(peak=3.0, corner=0.015), 0.15
    torch.manual_seed(0)
    scans = sample_images(field, 60, 0) + scan_noise * torch.randn(60, 1, SIDE, SIDE)
    prior = train_on_images(scans, tmp_path / "data", 0, {})

    assert prior.reference_noise == 0
    # The scans' own level is below every level that they can train, so the network extrapolates to it.
    for sigma, tolerance in [(scan_noise, 2 * TOLERANCE), (0.25, TOLERANCE), (0.5, TOLERANCE)]:
        noisy, sigmas = sample_images(field, 2, 1) + sigma * torch.randn(2, 1, SIDE, SIDE), torch.full((2,), sigma)
        assert measure_error(prior(noisy, sigmas), field(noisy, sigmas), sigma) < tolerance
