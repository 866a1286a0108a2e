"""Does the right likelihood beat a white Gaussian model of the same variance, on real slices?"""

import math
from pathlib import Path

import numpy as np
import typer
from common import compute_coverage, format_table, load_validation_slices, publish_results

import diffpost
from diffpost.evaluation.metrics import compute_psnr
from diffpost.volume.units import MIN_STORED_HU


def main(data: Path) -> None:
    """DATA holds ct/val."""
    slices = np.stack([piece.hu for piece in load_validation_slices(data, 1)])
    half, centre = slices[:, 176:336, :256], slices[:, 192:320, 192:320]
    cases = {
        "Student-t, scale 40 HU, 3 degrees of freedom": (diffpost.StudentT(40, 3), half, 40 * math.sqrt(3)),
        "Poisson, 50 HU a count": (
            diffpost.Poisson(50, MIN_STORED_HU),
            half,
            math.sqrt(50 * (half - MIN_STORED_HU).mean()),
        ),
        "The same, in tissue alone": (
            diffpost.Poisson(50, MIN_STORED_HU),
            centre,
            math.sqrt(50 * (centre - MIN_STORED_HU).mean()),
        ),
    }
    rows = []
    for name, (noise, truth, sigma) in cases.items():
        noisy = diffpost.simulate(truth, noise, seed=0)
        for model, assumed in {"its own": noise, f"white, {sigma:.0f} HU": diffpost.White(sigma)}.items():
            post = diffpost.denoise(noisy, assumed, seed=1)
            decibels = float(np.mean([compute_psnr(*pair) for pair in zip(post.mean, truth, strict=True)]))
            error = float(np.sqrt(np.mean((post.mean - truth) ** 2)))
            rows.append(
                [
                    name,
                    model,
                    decibels,
                    error,
                    *(compute_coverage(post.interval(level), truth) for level in (0.9, 0.99)),
                ]
            )
            print(rows[-1], flush=True)
    publish_results(
        "other_noise",
        "The middle slice of each ct/val patient, with the shipped prior: a band of 160 × 256 pixels from the air to "
        "the midline and, in the last case, the central 128 × 128, where the counts are nearly even and so nearly "
        "white. The noise's own likelihood takes four `gibbs` chains; the white model has the noise's mean variance, "
        "and takes one call.",
        format_table(["Noise", "Model", "PSNR (dB)", "RMSE, unclipped (HU)", "90% covers", "99% covers"], rows),
    )


if __name__ == "__main__":
    typer.run(main)
