"""The posterior does not depend on how a scan is divided into slabs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from dicom_cases import phantom

import diffpost
from diffpost import CTNoise, DenoiseOptions, Denoiser, Moments, White
from diffpost.inference.loop import iterate_posterior
from diffpost.inference.plan import make_inference_plan
from diffpost.volume.arrays import from_array

SLICE_COUNT, SIDE = 30, 24
NOISE = CTNoise(30, profile=tuple(np.linspace(0.8, 1.3, SLICE_COUNT)), slice_correlation=0.6)


class NeighbourAverage(Denoiser):
    """Shrinks each slice towards the mean of its neighbours, and counts the slices that it computes."""

    context_radius, takes_correlated, computed_count = 2, True, 0

    def moments(self, x, sigma, noise=None):
        distance = (torch.arange(len(x))[:, None] - torch.arange(len(x))).abs()
        weights = (distance <= (self.context_radius if hasattr(noise, "in_plane") else 0)).float()
        average = torch.einsum("ij,jchw->ichw", weights / weights.sum(1, keepdim=True), x)
        shrinkage = (sigma**2 / (sigma**2 + 0.05**2)).view(-1, 1, 1, 1)
        return Moments(x.lerp(average, shrinkage), torch.full_like(x, 0.01))

    def compute_slab_moments(self, x, sigma, noise, output):
        self.computed_count += len(x[output])
        return super().compute_slab_moments(x, sigma, noise, output)


def collect_arrays(plan, scan, *blocks):
    slabs = [slab for block in blocks or [None] for slab in iterate_posterior(plan, scan, block)]
    arrays = [np.stack([slab.marginal.mean, slab.marginal.std, *slab.samples]) for slab in slabs]
    return np.concatenate(arrays, 1), len(slabs)


@pytest.fixture(scope="module")
def volume():
    return from_array(phantom(SLICE_COUNT, SIDE, SIDE, sigma=30), (1.0, 0.7, 0.7))


@pytest.mark.parametrize("prior", [NeighbourAverage(), None], ids=["neighbour-average", "shipped"])
@pytest.mark.parametrize("options", [{}, {"samples": 2}, {"samples": 1, "dose_factor": 3}, {"samples": 1, "calls": 1}])
def test_result_is_independent_of_slab_length_and_blocks(volume, prior, options):
    prior = prior or diffpost.load_prior(device="cpu", dtype=torch.float32)
    plan = make_inference_plan(volume, DenoiseOptions(noise=NOISE, prior=prior, seed=0, **options))
    expected, whole_count = collect_arrays(plan, volume)
    small_plan = replace(plan, memory_budget_bytes=SIDE**2 * 1000)
    actual, divided_count = collect_arrays(small_plan, volume, range(13), range(13, SLICE_COUNT))
    assert divided_count > whole_count
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_halo_shrinks_with_each_call(volume):
    plan = make_inference_plan(volume, DenoiseOptions(noise=NOISE, prior=NeighbourAverage(), samples=1))
    collect_arrays(plan, volume, range(14, 16))
    assert plan.prior.computed_count == sum(2 + 2 * 2 * remaining for remaining in range(5))


def test_slices_without_a_step_are_independent():
    hu = phantom(4, SIDE, SIDE, sigma=30)
    stacked, alone = (diffpost.denoise(part, White(30), samples=1, seed=0) for part in (hu, hu[:1]))
    np.testing.assert_allclose(stacked.samples[:, :1], alone.samples, atol=0.5)


def test_repeated_phases_are_not_neighbours(data):
    scan = diffpost.read(data / "dicom/ge_multiphase_same_position")
    means = diffpost.denoise(scan, White(30), prior=NeighbourAverage()).mean
    for indices, step in scan.runs:
        run = scan.hu[indices.start : indices.stop]
        spacing = (step, *scan.spacing) if step else scan.spacing
        expected = diffpost.denoise(run, White(30), spacing=spacing, prior=NeighbourAverage()).mean
        np.testing.assert_allclose(
            means[indices.start : indices.stop, 200:300, 200:300], expected[:, 200:300, 200:300], atol=0.01
        )
    assert len(scan.runs) >= 3


def test_removed_noise_has_the_slice_correlation_of_a_real_series(data):
    scan = diffpost.read(data / "noisy/kits_KiTS-00001_1mm_run.npz")
    hu = scan.hu[:, 200:328, 100:228]
    post = diffpost.denoise(hu, spacing=(1.0, *scan.spacing), samples=1, seed=0)
    removed = hu - post.samples[0]
    assert post.noise.slice_correlation > 0.1
    assert abs(np.corrcoef(removed[:-1].ravel(), removed[1:].ravel())[0, 1] - post.noise.slice_correlation) < 0.1
