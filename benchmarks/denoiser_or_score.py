"""Does a denoiser serve as well as a score network? One network trained three ways, and a classical denoiser."""

from pathlib import Path

import numpy as np
import torch
import typer
from common import format_table, load_validation_slices, publish_results
from reference import HEADER, make_windowed_images, run_sampler
from skimage.restoration import denoise_tv_chambolle
from torch import Tensor

from diffpost import load_prior
from diffpost.diffusion.denoisers import as_denoiser
from diffpost.training.settings import make_settings
from diffpost.workflows.train import train_prior

SHARED = ["network.widths=[32,64]", "network.blocks=[2,2]", "data.size=256", "data.patch=64", "data.window=true"]
DENOISER = ["objective=denoise", "sigma_max=0.5", "network.modulation=false", "network.spread=none", "network.fold=2"]
RECIPES = {
    "NCSN": ["objective=ncsn", "network.modulation=false", "network.fold=2"],
    "told σ": DENOISER,
    "blind": [*DENOISER, "network.sees=nothing"],
}


def denoise_total_variation(x: Tensor, sigma: Tensor) -> Tensor:
    """Chambolle's denoiser, with a weight in proportion to σ."""
    images = [denoise_tv_chambolle(image[0].numpy(), weight=0.9 * float(s)) for image, s in zip(x, sigma, strict=True)]
    return torch.from_numpy(np.stack(images))[:, None]


def main(data: Path, output_directory: Path, steps: int = 2000) -> None:
    """DATA holds ct/train, ct/calib and ct/val. OUTPUT_DIRECTORY gets the priors."""
    denoisers = {}
    for number, (name, flags) in enumerate(RECIPES.items()):
        settings = make_settings("sde", flags=SHARED + flags, steps=steps, batch=16)
        train_prior(data / "ct/train", output_directory / f"prior-{number}", settings, data / "ct/calib")
        denoisers[name] = load_prior(output_directory / f"prior-{number}", "cpu")
    weights = sum(weight.numel() for weight in denoisers["NCSN"].network.parameters()) / 1e6
    images = make_windowed_images(load_validation_slices(data, 1), 256)[..., 64:192, 64:192]
    rows = [
        [name, *run_sampler(denoiser, images, sampler, sigma, 4, calls)[0]]
        for sigma in (0.1, 0.3)
        for sampler, calls in [("multistep", None), ("sde", 40)]
        for name, denoiser in (denoisers | {"total variation": as_denoiser(denoise_total_variation)}).items()
    ]
    publish_results(
        "denoiser_or_score",
        f"Each network is the same U-Net of {weights:.2f} M weights, trained for {steps:,} steps of 16 patches from "
        "ct/train at 256 × 256, in the window −160..240 HU. The NCSN learns its whole noise schedule, "
        "and the two denoisers "
        "σ up to 0.5. The test images are the central 128 × 128 of the middle slice of each ct/val patient, with 4 "
        "samples each. The columns are those of the reference experiment.",
        format_table(["Prior", *HEADER], rows),
    )


if __name__ == "__main__":
    typer.run(main)
