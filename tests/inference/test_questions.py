import numpy as np
import pytest
from dicom_cases import outside_circle
from label_cases import SPACING, ShrinkingDenoiser, make_sphere

import diffpost
from diffpost import CTNoise, SettingError, White
from diffpost.inference.questions import Observation, ask_samples

GAUSSIAN_PRIOR = ShrinkingDenoiser(40)
SMOOTH_PRIOR = ShrinkingDenoiser(8)  # It keeps 4% of a lesion under noise of 40 HU


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (White(40), {}),
        (CTNoise(40, slice_correlation=0.5), {}),
        (CTNoise(40, slice_correlation=0.5), {"spacing": SPACING[1:]}),
        (diffpost.StudentT(30, 3), {"calls": 20}),
        (diffpost.Poisson(1.5, -1024), {"calls": 20}),
    ],
    ids=["white", "correlated", "unknown step", "student-t", "poisson"],
)
def test_intervals_cover_lesions_that_the_samples_erase(noise, options):
    cell, counts = make_sphere((4, 10, 10), (1.5, 4.5, 4.5), 3.3) > 0, (3, 7, 7)
    labels = np.kron(np.arange(np.prod(counts)).reshape(counts), np.ones(cell.shape, int))
    lesions = np.tile(cell, counts)
    truth = np.random.default_rng(0).normal(40, 8, labels.shape) - 30 * lesions
    noisy = diffpost.simulate(truth, noise, spacing=SPACING, seed=0)
    post = diffpost.denoise(noisy, noise, prior=SMOOTH_PRIOR, samples=19, seed=0, **{"spacing": SPACING} | options)

    def measure_lesions(x):
        return np.r_[
            np.bincount(labels[lesions], x[lesions]) / cell.sum(), np.bincount(labels.ravel(), (x < 25).ravel())
        ]

    answers = ask_samples(Observation(post.scan, range(12), post.mean, noise, None), post.samples, measure_lesions, 0)
    lower, upper = np.transpose([answer.interval() for answer in answers])
    mean_coverage, volume_coverage = np.mean(
        ((lower <= measure_lesions(truth)) & (measure_lesions(truth) <= upper)).reshape(2, -1), 1
    )
    assert 0.88 < mean_coverage < 0.995
    assert volume_coverage > 0.85
    assert np.mean([answer.values.min() for answer in answers[: np.prod(counts)]]) > 25  # The truth is 10


@pytest.mark.parametrize("dose_factor", [None, 2])
def test_mean_agrees_with_region_and_padding_is_untouched(dose_factor):
    padding, mask = outside_circle(24, 24), make_sphere((3, 24, 24), (1, 12, 12), 4) > 0
    noise = CTNoise(40, slice_correlation=0.4)
    noisy = diffpost.simulate(np.where(padding, -2000, 40.0 + 60 * mask), noise, spacing=SPACING, seed=0)
    post = diffpost.denoise(
        noisy, noise, spacing=SPACING, prior=GAUSSIAN_PRIOR, samples=199, calls=2, seed=0, dose_factor=dose_factor
    )
    samples = post.samples.copy()

    def measure_mean(volume):
        assert (volume[:, padding] == -2000).all()
        volume -= 1  # Modifying the argument is harmless
        return volume[mask].mean() + 1

    answer, region = post.ask(measure_mean), post.region(mask)
    assert answer.interval() == pytest.approx(region.interval(), abs=0.4 * region.std)
    assert answer.probability_above(answer.interval(0.8)[0]) == pytest.approx(0.9, abs=0.006)
    np.testing.assert_allclose(answer.values, samples[:, mask].mean(1), atol=1e-3)
    assert np.array_equal(post.samples, samples)


def test_shapes_ranges_and_refusals():
    hu = np.random.default_rng(0).normal(40, 30, (2, 16, 20))
    post, unsampled = (
        diffpost.denoise(hu, White(30), prior=GAUSSIAN_PRIOR, samples=count, seed=0) for count in (19, 0)
    )
    assert [post.ask(np.ndim, index).interval() for index in (None, 0, -1)] == [(3, 3), (2, 2), (2, 2)]
    assert post.ask(lambda x: np.sum(x > 150)).interval()[0] == 0
    assert post.ask(lambda x: x[0, 0, 0] > hu[0, 0, 0]).interval() == (0, 1)
    for question, message in [
        (lambda: post.ask(np.mean, 2), "no slice 2"),
        (lambda: post.ask(np.mean, 1).interval(0.95), "at least 39 samples"),
        (lambda: post.ask(lambda x: np.nan).interval(), "finite"),
        (lambda: unsampled.ask(np.mean, 1), "needs samples"),
    ]:
        with pytest.raises(SettingError, match=message):
            question()


@pytest.mark.parametrize("shift", [0, 25])
def test_custom_noise_must_be_centred(shift):
    noise = diffpost.CustomNoise(lambda y, x: -(((y - x - shift) / 30) ** 2) / 2, 30)
    post = diffpost.denoise(
        np.random.default_rng(0).normal(40 + shift, 31, (32, 32)), noise, prior=SMOOTH_PRIOR, samples=4, seed=0
    )
    if shift:
        with pytest.raises(SettingError, match="centred"):
            post.ask(np.mean)
    else:
        assert post.ask(np.mean).mean == pytest.approx(40, abs=3)
