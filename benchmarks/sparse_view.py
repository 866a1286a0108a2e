"""Sparse-view CT: the posterior mean beside filtered back-projection with our denoiser, and total variation.

python benchmarks/sparse_view.py DATA
"""

import itertools
from pathlib import Path

import numpy as np
import torch
import typer
from common import Array, compute_coverage, format_table, load_validation_slices, publish_results
from torch import Tensor

import diffpost
from diffpost.ct.physics import back_project, compute_hann_gain
from diffpost.diffusion.noise import Purpose, RandomStreams
from diffpost.diffusion.operators import LinearMap, make_transpose
from diffpost.evaluation.metrics import compute_psnr
from diffpost.uncertainty.intervals import estimate_marginal_posterior
from diffpost.volume.scan import select_spaced_indices
from diffpost.volume.units import WINDOW_WIDTH_HU, to_hu, to_model_units

PROJECTION = diffpost.Projection(60)
NOISE = diffpost.White(1.0)  # In the prior's units times pixel lengths
AIR = to_model_units(-1000.0)
TV_WEIGHTS, TV_ITERATIONS = (2.0, 3.5, 6.0), 500
DENOISER_SIGMAS_HU = (40, 70, 110, 160)


def compute_gradient(x: Tensor) -> Tensor:
    """Return the forward differences of `x`, [B, 1, H, W], as [B, 2, H, W]."""
    return torch.cat([x.diff(dim=2, append=x[:, :, -1:]), x.diff(dim=3, append=x[..., -1:])], 1)


def minimise_total_variation(y: Tensor, start: Tensor) -> Tensor:
    """Return the minimiser of ‖Ax − y‖²/2σ² + weight·TV(x), x ≥ air, for each of `TV_WEIGHTS` (Chambolle–Pock)."""
    weights = torch.tensor(TV_WEIGHTS).view(-1, 1, 1, 1)
    x = extrapolated = start.expand(len(weights), -1, -1, -1)
    operator = LinearMap(PROJECTION, x, PROJECTION(x).shape)
    transpose_gradient = make_transpose(compute_gradient, x)
    primal_step = 0.003
    data_step, gradient_step = 0.49 / (primal_step * operator.norm**2), 0.49 / (primal_step * 8)
    data_dual, gradient_dual = torch.zeros_like(y), torch.zeros_like(compute_gradient(x))
    for _ in range(TV_ITERATIONS):
        data_dual = (data_dual + data_step * (PROJECTION(extrapolated) - y)) / (1 + data_step * NOISE.sigma**2)
        gradient_dual = gradient_dual + gradient_step * compute_gradient(extrapolated)
        gradient_dual /= (torch.hypot(*gradient_dual.split(1, 1)) / weights).clamp(min=1)
        updated = (x - primal_step * (operator.transpose(data_dual) + transpose_gradient(gradient_dual))).clamp(min=AIR)
        x, extrapolated = updated, 2 * updated - x
    return x


def reconstruct_baselines(prior: diffpost.Denoiser, y: Tensor, shape: torch.Size) -> dict[str, Array]:
    """Return the candidates of each baseline, [candidate, H, W] in HU."""
    sinogram = (y - PROJECTION(torch.full(shape, AIR)))[0, 0]
    kernels = (compute_hann_gain, torch.ones_like)
    filtered = torch.stack([AIR + back_project(sinogram, (shape[2], shape[3]), 1.0, kernel) for kernel in kernels])[
        :, None
    ]
    denoised = [
        prior(image[None], torch.tensor([sigma / WINDOW_WIDTH_HU]))
        for image, sigma in itertools.product(filtered, DENOISER_SIGMAS_HU)
    ]
    candidates = {
        "Filtered back-projection": filtered,
        "The same, then our denoiser": torch.cat(denoised),
        "Total variation": minimise_total_variation(y, filtered[:1]),
    }
    return {name: to_hu(images)[:, 0].numpy() for name, images in candidates.items()}


@torch.no_grad()
def main(data: Path, slice_count: int = 2, samples: int = 6, calls: int = 100, split: str = "val") -> None:
    """DATA holds ct/val."""
    prior, slices = diffpost.load_prior(device="cpu"), load_validation_slices(data, 1, split)
    psnrs, coverages = dict[str, list[float]](), []
    for index in select_spaced_indices(len(slices), slice_count):
        x = diffpost.Downsample(2)(to_model_units(torch.from_numpy(slices[index].hu).clamp(min=-1000))[None, None])
        y = NOISE.corrupt(PROJECTION(x), RandomStreams(0, Purpose.SIMULATION, [(index,)]))
        truth, candidates = to_hu(x)[0, 0].numpy(), reconstruct_baselines(prior, y, x.shape)
        ys, shape = y.expand(samples, -1, -1, -1), (samples, *x.shape[1:])
        draws = diffpost.sample_posterior(prior, ys, NOISE, operator=PROJECTION, shape=shape, calls=calls, seed=index)
        draws_hu = to_hu(draws)[:, 0].numpy()
        mean = draws_hu.mean(0)
        candidates |= {"One sample": draws_hu[:1], f"Mean of {samples} samples": mean[None]}
        for name, images in candidates.items():
            values = [compute_psnr(image, truth) for image in images]
            psnrs.setdefault(name, []).append(max(values))
            print(index, name, np.round(values, 2), flush=True)
        coverages.append(compute_coverage(estimate_marginal_posterior(draws_hu).interval(0.9), truth))
    publish_results(
        "sparse_view",
        f"Written by `python benchmarks/sparse_view.py DATA`. The middle slice of {slice_count} ct/{split} patients, "
        f"averaged to 256 × 256, with {PROJECTION.views} parallel-beam views and white noise of "
        f"{NOISE.sigma * WINDOW_WIDTH_HU:g} HU·pixels on each ray. The same operator simulates and reconstructs. Each "
        f"sample takes {calls} calls of the shipped prior. Each baseline has its best setting for each slice: the Hann "
        f"or the ramp filter, the denoiser's σ from {DENOISER_SIGMAS_HU} HU, and the weight of total variation from "
        f"{TV_WEIGHTS}. PSNR is in the window −160 to 240 HU.",
        format_table(
            ["Method", "PSNR (dB)", "By slice"],
            (
                [name, float(np.mean(values)), ", ".join(f"{value:.2f}" for value in values)]
                for name, values in psnrs.items()
            ),
        ),
        f"The 90% interval from the samples covers {np.mean(coverages):.1f}% of the body's pixels "
        f"({min(coverages):.1f} to {max(coverages):.1f}% by slice).",
    )


if __name__ == "__main__":
    typer.run(main)
