"""The coverage of `dose_factor=4` on ct/calib against the fraction of a prior's `reference_noise` that it subtracts."""

from pathlib import Path

import numpy as np
import typer
from common import compute_coverage, format_table, load_validation_slices, publish_results

import diffpost
from diffpost.ct.dose import REPRODUCED_REFERENCE_FRACTION
from diffpost.volume.units import WINDOW_WIDTH_HU

FRACTIONS = (0.4, 0.6, 0.8, 1.0)
MIN_SLICE_PERCENTILE = 10


def main(data: Path, prior: str | None = None) -> None:
    """DATA holds ct/calib."""
    denoiser, slices = diffpost.load_prior(prior), load_validation_slices(data, 1, "calib")
    stated_hu = denoiser.config.reference_noise
    noisy = [diffpost.simulate(s.hu, dose_factor=0.25, spacing=s.spacing, seed=i) for i, s in enumerate(slices)]
    rows = []
    for fraction in FRACTIONS:
        denoiser.reference_noise = fraction / REPRODUCED_REFERENCE_FRACTION * stated_hu / WINDOW_WIDTH_HU
        coverages = [
            compute_coverage(diffpost.denoise(hu, spacing=s.spacing, prior=denoiser, dose_factor=4).interval(0.9), s.hu)
            for hu, s in zip(noisy, slices, strict=True)
        ]
        rows.append([fraction, float(np.mean(coverages)), float(np.percentile(coverages, MIN_SLICE_PERCENTILE))])
    publish_results(
        "reference_noise",
        f"One slice of each of the {len(slices)} series of ct/calib, at a simulated quarter dose: the percentage of "
        "the original's pixels above −500 HU inside the 90% interval of `dose_factor=4`, if the prior is taken to "
        f"reproduce each fraction of its `reference_noise` of {stated_hu:g} HU. "
        f"diffpost uses {REPRODUCED_REFERENCE_FRACTION}.",
        format_table(["Fraction", "Mean (%)", f"{MIN_SLICE_PERCENTILE}th percentile of slices (%)"], rows),
    )


if __name__ == "__main__":
    typer.run(main)
