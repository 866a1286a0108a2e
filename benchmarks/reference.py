"""The reference experiment: train an NCSN and an SDE prior at 256 x 256, then sample posteriors with each sampler."""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import typer
from common import format_table, load_validation_slices, publish_results
from torch import Tensor

from diffpost import White, load_prior, sample_posterior
from diffpost.diffusion.denoisers import Denoiser, Moments
from diffpost.diffusion.noise import GaussianNoise, Purpose, RandomStreams
from diffpost.priors.storage import Prior
from diffpost.training.cache import prepare_slice
from diffpost.training.settings import make_settings
from diffpost.volume.scan import Slice
from diffpost.volume.units import to_model_units
from diffpost.workflows.train import train_prior

SIGMAS = (0.1, 0.2, 0.3, 0.4)
HEADER = ["Sampler", "σ₀", "Input dB", "Sample dB", "Mean dB", "Spread / error", "Residual / σ₀", "Lag 1", "Calls", "s"]


class CountingDenoiser(Denoiser):
    """A prior that counts its calls."""

    def __init__(self, prior: Denoiser) -> None:
        self.prior, self.sigma_range, self.calls = prior, prior.sigma_range, 0

    def moments(self, x: Tensor, sigma: Tensor, noise: GaussianNoise | None = None) -> Moments:
        self.calls += 1
        return self.prior.moments(x, sigma, noise)


def make_windowed_images(slices: list[Slice], size: int) -> Tensor:
    """Return `slices` resized to `size` and clipped to the window, as [n, 1, size, size] in 0..1."""
    hu = torch.from_numpy(np.stack([prepare_slice(ct_slice, size) for ct_slice in slices])).float()
    return to_model_units(hu)[:, None].clamp(0, 1)


def compute_psnr(x: Tensor, clean: Tensor) -> float:
    return float(-10 * (x - clean).square().mean((-1, -2)).log10().mean())


def run_sampler(
    prior: Denoiser, images: Tensor, sampler: str, sigma: float, count: int, calls: int | None = None
) -> tuple[list[object], Tensor, Tensor]:
    """Return one row of the table, the noisy images, and their samples, [images, count, H, W]."""
    noisy = White(sigma).corrupt(images, RandomStreams(0, Purpose.SIMULATION, ((i,) for i in range(len(images)))))
    counter, start_time, batches = CountingDenoiser(prior), time.process_time(), []
    for i, y in enumerate(noisy.to(prior.device if isinstance(prior, Prior) else "cpu")):
        ys, streams = (
            y.expand(count, -1, -1, -1),
            RandomStreams(1, Purpose.POSTERIOR_SAMPLE, ((i, k) for k in range(count)), y.device),
        )
        batches.append(sample_posterior(counter, ys, White(sigma), sampler=sampler, calls=calls, seed=streams))
    samples = torch.stack(batches)[:, :, 0].cpu()
    seconds = (time.process_time() - start_time) / len(images) / count
    mean, residual = samples.mean(1, keepdim=True), noisy - samples
    ratio = (samples.var(1).mean() * (1 + 1 / count) / (mean - images).square().mean()).sqrt()
    lag = (residual[..., 1:] * residual[..., :-1]).mean() / residual.square().mean()
    scores = [compute_psnr(x, images) for x in (noisy, samples, mean)] + [float(ratio), float(residual.std() / sigma)]
    row = [f"`{sampler}`", f"{sigma:g}", *scores, f"{lag:+.3f}", counter.calls // len(images), seconds]
    print(*row, flush=True)
    return row, noisy, samples


def plot_samples(path: Path, clean: Tensor, runs: dict[float, tuple[Tensor, Tensor]]) -> None:
    """Plot the original, the perturbed image, three samples and the standard deviation, for each σ₀."""
    figure, axes = plt.subplots(len(runs), 6, figsize=(15, 2.5 * len(runs)), layout="constrained", squeeze=False)
    for row, (sigma, (noisy, samples)) in zip(axes, runs.items(), strict=True):
        titles = ["original", f"perturbed, σ₀ = {sigma}", "sample", "sample", "sample"]
        for ax, title, image in zip(row, titles, [clean, noisy, *samples[:3]], strict=False):
            ax.imshow(image.squeeze(), cmap="gray", vmin=0, vmax=1)
            ax.set_title(title)
        figure.colorbar(row[5].imshow(samples.std(0), cmap="magma", vmin=0, vmax=0.15))
        row[5].set_title("standard deviation")
        for ax in row:
            ax.axis("off")
    figure.savefig(path, dpi=110)


def compare_samplers(
    prior: Prior, images: Tensor, samplers: list[str], sigmas: tuple[float, ...], count: int, stem: Path
) -> str:
    rows = []
    for sampler in samplers:
        examples = {}
        for sigma in sigmas:
            row, noisy, samples = run_sampler(prior, images, sampler, sigma, count)
            rows.append(row)
            examples[sigma] = noisy[len(images) // 2].clone(), samples[len(images) // 2].clone()
        plot_samples(stem.with_name(f"{stem.name}-{sampler}.png"), images[len(images) // 2], examples)
    return format_table(HEADER, rows)


def main(
    data: Path, output_directory: Path, ncsn_steps: int = 2000, sde_steps: int = 3000, batch: int = 4, subset: int = 2
) -> None:
    """DATA holds ct/train, ct/calib and ct/val. OUTPUT_DIRECTORY gets the priors and figures; rerun to resume."""
    priors, budgets = {}, []
    for preset, steps in {"ncsn": ncsn_steps, "sde": sde_steps}.items():
        train_prior(
            data / "ct/train",
            output_directory / preset,
            make_settings(preset, steps=steps, batch=batch),
            data / "ct/calib",
        )
        priors[preset] = prior = load_prior(output_directory / preset)
        weights = sum(weight.numel() for weight in prior.network.parameters()) / 1e6
        budgets.append(f"`{preset}` has {weights:.2f} M weights and took {steps:,} steps of {batch} images")
    ncsn, sde, slices = priors["ncsn"], priors["sde"], load_validation_slices(data)[:128]
    images, subset_indices = (
        make_windowed_images(slices, 256),
        [int((i + 0.5) * len(slices) / subset) for i in range(subset)],
    )
    publish_results(
        "reference",
        f"The prior {' and '.join(budgets)}, on ct/train. "
        f"The highest noise level is {ncsn.sigma_range[1]:.0f}. Images are "
        "the window −160..240 HU as 0..1, and PSNR is taken without clipping. *Spread / error* is the samples' "
        "standard deviation over the real error of their mean, corrected for their number: 1 is calibrated. "
        "*Residual* is y minus a sample, which should have level σ₀ and no correlation at lag 1. Calls and CPU "
        "seconds are for one sample.",
        "**NCSN, 128 validation images at 256 × 256, 8 samples each**",
        compare_samplers(ncsn, images, ["multistep"], SIGMAS, 8, output_directory / "ncsn-all"),
        f"**NCSN, {subset} of those images (numbers {', '.join(map(str, subset_indices))}), 3 samples each**",
        compare_samplers(
            ncsn,
            images[subset_indices],
            ["multistep", "langevin", "guided_sde"],
            SIGMAS,
            3,
            output_directory / "ncsn-subset",
        ),
        "**SDE prior, the same subset**",
        compare_samplers(
            sde, images[subset_indices], ["multistep", "sde", "guided_sde"], SIGMAS, 3, output_directory / "sde-subset"
        ),
        f"**SDE prior, image {subset_indices[-1]} at 512 × 512 (twice the size that it was trained at), 3 samples**",
        compare_samplers(
            sde,
            make_windowed_images([slices[subset_indices[-1]]], 512),
            ["sde", "guided_sde"],
            (0.1, 0.4),
            3,
            output_directory / "sde-512",
        ),
    )


if __name__ == "__main__":
    typer.run(main)
