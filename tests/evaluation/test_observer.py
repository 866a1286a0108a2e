"""The model observer against closed forms."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import ndtri
from scipy.stats import mannwhitneyu

from diffpost.evaluation.lesions import make_lesion_profile
from diffpost.evaluation.observer import (
    compute_decision_values,
    compute_detectability,
    compute_snr,
    estimate_detectability,
    make_observer_channels,
)


def make_gaussian_channels(rng, site_count, detectability, channel_count=7):
    noise = rng.standard_normal((site_count, channel_count))
    return np.stack([noise, noise + detectability / channel_count**0.5])


def test_invertible_linear_filter_does_not_change_ideal_detectability():
    channels = make_gaussian_channels(np.random.default_rng(0), 400, 2, channel_count=25)
    filtered = ndimage.gaussian_filter(channels.reshape(2, -1, 5, 5), 0.7, axes=(2, 3)).reshape(channels.shape)
    expected, actual = (estimate_detectability(x).detectability for x in (channels, filtered))
    assert actual.value == pytest.approx(expected.value, rel=1e-6)
    assert expected.value == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("diameter", "min_efficiency"), [(3, 0.95), (5, 0.93), (10, 0.87)])
@pytest.mark.parametrize("step", [1, 3])
def test_channels_approach_ideal_observer_of_sphere_in_white_noise(diameter, min_efficiency, step):
    profile = make_lesion_profile(diameter, (0.7, 0.8), step * np.arange(-5, 6), step)
    weights = make_observer_channels(profile, diameter, (0.7, 0.8))
    shift = weights @ profile.ravel()
    efficiency = np.sqrt(shift @ np.linalg.pinv(weights @ weights.T) @ shift) / np.linalg.norm(profile)
    assert min_efficiency < efficiency <= 1
    np.testing.assert_allclose(weights.sum(1), 0, atol=1e-4)


@pytest.mark.parametrize("transform", [np.sinh, lambda t: t - 2 * np.tanh(t / 2.5), lambda t: np.exp(t / 2)])
def test_detectability_matches_roc_area_after_monotonic_transform(transform):
    values = transform(np.random.default_rng(0).standard_normal(5000) + np.array([[0], [2.5]]))
    area = mannwhitneyu(values[1], values[0]).statistic / values.shape[1] ** 2
    assert compute_detectability(values) == pytest.approx(2**0.5 * ndtri(area), rel=0.03)
    assert compute_snr(values) < 2.25


@pytest.mark.parametrize(("site_count", "detectability"), [(40, 1), (100, 3), (60, 8)])
def test_confidence_interval_covers_true_detectability(site_count, detectability):
    rng = np.random.default_rng(site_count)
    estimates = [
        estimate_detectability(make_gaussian_channels(rng, site_count, detectability)).detectability for _ in range(100)
    ]
    lower, upper = np.transpose([estimate.compute_interval() for estimate in estimates])
    values = np.array([estimate.value for estimate in estimates])
    assert np.mean((lower < detectability) & (detectability < upper)) >= 0.89
    assert values.mean() == pytest.approx(detectability, rel=0.06)
    assert np.median(upper - lower) < 6 * values.std()


def test_paired_interval_covers_true_loss():
    rng, intervals = np.random.default_rng(0), []
    for _ in range(60):
        channels = make_gaussian_channels(rng, 100, 2)
        degraded = channels + 0.5 * rng.standard_normal(channels.shape[1:])
        before, after = (estimate_detectability(x).detectability for x in (channels, degraded))
        intervals.append((after - before).compute_interval())
    (lower, upper), expected = np.transpose(intervals), 2 / np.hypot(1, 0.5) - 2
    assert np.mean((lower < expected) & (expected < upper)) >= 0.88


def test_constant_output_has_zero_detectability():
    assert compute_detectability(compute_decision_values(np.zeros((2, 30, 7)))) == 0
