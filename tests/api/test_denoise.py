import json

import numpy as np
import pytest
import torch
from dicom_cases import outside_circle, phantom
from scipy import ndimage

import diffpost
from diffpost import CTNoise, White
from diffpost.diffusion.exact import Mixture
from diffpost.errors import InputError, PriorError, SettingError
from diffpost.io.example import load_example_scan
from diffpost.io.files import read_scans
from diffpost.priors.statistics import measure_texture_std

GAUSSIAN = Mixture((1.0,), (0.5,), (0.1,))  # 40 ± 40 HU


@pytest.fixture(scope="module")
def clean():
    return load_example_scan().hu[0, 128:320, 130:354]


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def test_gaussian_prior_matches_closed_form_in_hu():
    post = diffpost.denoise(np.full((200, 200), 120.0), White(40), prior=GAUSSIAN, samples=2, seed=0)
    np.testing.assert_allclose(post.mean, 80, atol=1e-3)
    np.testing.assert_allclose(post.std, 40 / 2**0.5, atol=1e-3)
    np.testing.assert_allclose(post.interval(0.9)[1], 80 + 1.6449 * 40 / 2**0.5, atol=0.01)
    assert abs(post.samples.mean() - 80) < 0.3
    assert abs(post.samples.std() - 40 / 2**0.5) < 0.3


@pytest.mark.parametrize(
    ("noise", "prior"), [(White(40), lambda x, sigma: GAUSSIAN(x, sigma)), (diffpost.Laplace(30), GAUSSIAN)]
)
def test_sample_based_intervals_have_nominal_coverage(noise, prior):
    truth = np.random.default_rng(0).normal(40, 40, (100, 100))
    post = diffpost.denoise(diffpost.simulate(truth, noise, seed=0), noise, prior=prior, seed=0)
    lower, upper = post.interval(0.9)
    assert post.samples.shape == (0, 100, 100)
    assert abs(np.mean((lower < truth) & (truth < upper)) - 0.9) < 0.015


@pytest.mark.parametrize("noise", [White(40), White(200), CTNoise(40), None])
def test_shipped_prior_reduces_and_predicts_error(clean, noise):
    noisy = diffpost.simulate(clean, noise or CTNoise(50), seed=0)
    post, body = diffpost.denoise(noisy, noise, samples=2, seed=0), clean > -500
    error = compute_rms((post.mean - clean)[body])
    assert error < 0.65 * compute_rms((noisy - clean)[body])
    assert 0.85 < compute_rms(post.std[body]) / error < 1.15
    assert 0.85 < compute_rms((post.samples - post.mean)[:, body]) / error < 1.15


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (37, 51), (1, 33, 20), (2, 16, 17)])
def test_output_shape_matches_any_input_shape(shape):
    post = diffpost.denoise(np.random.default_rng(0).normal(50, 30, shape), CTNoise(30), samples=2)
    assert post.mean.shape == post.std.shape == shape
    assert post.samples.shape == (2, *shape)
    assert np.isfinite(post.samples).all()
    assert (post.std > 0).all()


def test_samples_are_independent_of_sample_count():
    hu = phantom(1, 48, 48, sigma=30).repeat(2, 0)
    prior = diffpost.load_prior(dtype=torch.float32)
    two, five, other = (
        diffpost.denoise(hu, CTNoise(30), samples=n, seed=s, prior=prior).samples for n, s in [(2, 0), (5, 0), (2, 1)]
    )
    np.testing.assert_allclose(two, five[:2], atol=0.01)
    assert min(compute_rms(two - other), compute_rms(two[0] - two[1]), compute_rms(two[:, 0] - two[:, 1])) > 2


def test_batch_size_is_halved_on_out_of_memory():
    def make_memory_limited(limit):
        def denoiser(x, sigma):
            if len(x) > limit:
                raise torch.OutOfMemoryError
            return GAUSSIAN(x, sigma)

        return denoiser

    unlimited, limited = (
        diffpost.denoise(phantom(1, 16, 16), White(40), prior=make_memory_limited(n), samples=11, seed=0)
        for n in (99, 3)
    )
    np.testing.assert_allclose(limited.samples, unlimited.samples, atol=1e-3)


@pytest.mark.parametrize("value", [-1024, -2000, -3024])
def test_padding_is_restored_without_edge_bias(value):
    outside = outside_circle(128, 128)
    hu = np.where(outside, value, np.random.default_rng(0).normal(40, 25, (128, 128)))
    post = diffpost.denoise(hu, samples=1, seed=0)
    assert abs(post.noise.sigma - 25) < 1.5
    assert (post.mean[outside] == value).all()
    assert (post.samples[0][outside] == value).all()
    assert not post.std[outside].any()
    rim = ndimage.binary_dilation(outside, iterations=3) & ~outside
    assert abs((post.mean - hu)[rim].mean()) < 3


def test_custom_noise_without_draw_skips_only_the_noise_check(tmp_path):
    noise = diffpost.CustomNoise(lambda y, x: -(y - x).abs() / 20, 28)
    diffpost.denoise(phantom(1, 48, 48), noise, calls=12).save(tmp_path / "out")
    names = [check["name"] for check in json.loads((tmp_path / "out/run.json").read_text(encoding="utf-8"))["checks"]]
    assert "pixel size" in names
    assert "level of the removed noise" not in names


def test_bias_of_clipped_air_is_reduced(clean):
    truth = clean.copy()
    truth[60:130, 70:150] = -1000
    noisy, gas = diffpost.simulate(truth, CTNoise(50), seed=0).clip(min=-1024), np.s_[70:120, 80:140]
    assert abs(diffpost.denoise(noisy).mean[gas].mean() + 1000) < 0.6 * (noisy[gas].mean() + 1000)


def test_metal_is_not_clipped(clean):
    hu = diffpost.simulate(clean, White(30), seed=0)
    hu[90:100, 100:110] += 25_000
    assert np.abs(diffpost.denoise(hu, White(30)).mean - hu).max() < 200


def test_bfloat16_agrees_with_float32(clean):
    noisy = diffpost.simulate(clean, White(40), seed=0)
    means = [
        diffpost.denoise(noisy, White(40), prior=diffpost.load_prior(dtype=d)).mean
        for d in (torch.bfloat16, torch.float32)
    ]
    assert 0 < compute_rms(means[0] - means[1]) < 0.5


def test_dose_factor_interpolates_between_input_and_posterior(clean):
    noisy = diffpost.simulate(clean, CTNoise(60), seed=0)
    options = {"samples": 1, "seed": 0, "prior": diffpost.load_prior(dtype=torch.float32)}
    same, four, vast, full = (diffpost.denoise(noisy, dose_factor=f, **options) for f in (1, 4, 1e6, None))
    np.testing.assert_allclose(same.samples[0], noisy, atol=0.01)
    assert not same.std.any()
    np.testing.assert_allclose(vast.mean, full.mean, atol=1.5)
    assert abs(diffpost.estimate_noise(four.samples[0]).sigma / full.noise.sigma - 0.5) < 0.06


def test_sigma_overrides_level_but_not_profile_or_spectrum():
    quiet = phantom(4, 128, 128, sigma=0)
    quiet[2] = -950  # No tissue: takes its level from its neighbours
    hu = diffpost.simulate(quiet, CTNoise(20, profile=(1, 1, 1.5, 2)), seed=0)
    noise, given = diffpost.estimate_noise(hu), diffpost.estimate_noise(hu, sigma=33)
    np.testing.assert_allclose(noise.sigma * np.array(noise.profile), [20, 20, 30, 40], rtol=0.08)
    assert (given.sigma, given.spectrum, given.profile) == (33, noise.spectrum, noise.profile)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise": White(400)}, PriorError, "400 HU, and the shipped prior ct was trained for 1 to 250 HU"),
        ({"noise": White(0.1)}, PriorError, "0.1 HU"),
        ({"noise": 40}, SettingError, "White"),
        ({"noise": CTNoise(30), "prior": lambda x, sigma: x}, PriorError, "white noise only"),
        ({"noise": White(30), "prior": "ncsn-64"}, PriorError, "clipped"),
        ({"noise": diffpost.Laplace(20), "sampler": "sde"}, SettingError, "cannot handle Laplace"),
        ({"noise": diffpost.Poisson(10)}, InputError, "negative counts.*zero=-1024"),
        ({"noise": diffpost.Laplace(20), "dose_factor": 2}, SettingError, "Gaussian"),
        ({"sampler": "ddim"}, SettingError, "ddim"),
        ({"dose_factor": 0.5}, SettingError, "at least 1"),
        ({"samples": -1}, SettingError, "samples"),
        ({"samples": 10**8}, SettingError, "samples must be an integer from 0 to 10000"),
        ({"seed": 10**30}, SettingError, "seed"),
        ({"sigma": "30"}, SettingError, "sigma"),
        ({"smaples": 2}, SettingError, "did you mean samples"),
        ({"prior": "nowhere"}, PriorError, "nowhere"),
        ({"device": "cuda:99"}, SettingError, "cuda:99"),
    ],
)
def test_invalid_option_error_names_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        diffpost.denoise(phantom(1, 64, 64, sigma=30), **options)


def test_noise_estimate_is_not_inflated_by_chest_anatomy(data):
    for scan in read_scans(data / "ct/train"):
        ct_slice = scan.slice(len(scan) // 2)
        assert diffpost.estimate_noise(ct_slice.hu, ct_slice.spacing).sigma < 2.2 * measure_texture_std(ct_slice.hu), (
            scan.patient
        )


def test_real_noise_is_halved_without_bias(data):
    scan = diffpost.read(data / "noisy/colonography_0518_spaced.npz")
    hu = scan.hu[::3]
    mean = diffpost.denoise(hu, spacing=scan.spacing).mean
    smooth, removed = ndimage.gaussian_filter(hu, (0, 2, 2)), hu - mean
    for lower, upper in [(-200, -30), (-30, 300)]:  # Fat, and other soft tissue
        interior = ndimage.binary_erosion((smooth > lower) & (smooth < upper), np.ones((1, 7, 7)))
        assert abs(removed[interior].mean()) < 1
    assert measure_texture_std(mean[1]) < 0.5 * measure_texture_std(hu[1])
    # Blurring an edge removes a multiple of its band-pass image
    band_pass = ndimage.gaussian_filter(mean, (0, 1, 1)) - ndimage.gaussian_filter(mean, (0, 3, 3))
    edges = np.abs(band_pass) > 30
    assert abs((removed * band_pass)[edges].sum() / (band_pass**2)[edges].sum()) < 0.02


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(clean):
    noisy = diffpost.simulate(clean, CTNoise(40), seed=0)
    cpu, cuda = (diffpost.denoise(noisy, device=device, samples=2) for device in ("cpu", "cuda"))
    assert compute_rms(cpu.mean - cuda.mean) < 0.5
    assert abs(compute_rms(cuda.samples - cuda.mean) / compute_rms(cpu.samples - cpu.mean) - 1) < 0.05


@pytest.mark.parametrize("kernel", ["soft", "bone"])
def test_estimated_level_matches_phantom_insert(data, kernel):
    scan = diffpost.read(data / f"noisy/phantom_philips_{kernel}_run.npz")
    noise, insert = diffpost.estimate_noise(scan), scan.pixels(0)[280:300, 245:265]  # Later slices have streaks there
    design = np.column_stack([np.ones(insert.size), *np.indices(insert.shape).reshape(2, -1)])  # Removes shading
    (residual,) = np.linalg.lstsq(design, insert.ravel())[1]
    local = noise.on(torch.from_numpy(scan.pixels(0)), scan.spacing)
    assert (
        abs(local.sigma * local.level[..., 280:300, 245:265].mean() / np.sqrt(residual / (insert.size - 3)) - 1) < 0.15
    )
