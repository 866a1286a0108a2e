"""The shipped prior against BM3D on all of ct/val, with white noise."""

from pathlib import Path

import numpy as np
import typer
from cases import Case, get_bm3d_estimate, make_white_case
from common import compute_coverage, format_table, load_validation_slices, publish_results

import diffpost
from diffpost.evaluation.metrics import compute_psnr


def measure_case(case: Case) -> list[float]:
    given, blind = diffpost.denoise(case.noisy, case.noise), diffpost.denoise(case.noisy, spacing=case.ct_slice.spacing)
    noisy, peer, ours, blind_psnr = (
        compute_psnr(x, case.ct_slice.hu) for x in (case.noisy, get_bm3d_estimate(case), given.mean, blind.mean)
    )
    covered = [compute_coverage(given.interval(level), case.ct_slice.hu) for level in (0.5, 0.9, 0.99)]
    return [noisy, peer, ours, ours - peer, 100.0 * (ours > peer), blind_psnr, *covered]


def main(data: Path) -> None:
    """DATA holds ct/val."""
    slices = load_validation_slices(data)
    rows = [
        [
            sigma,
            *np.mean(
                [measure_case(make_white_case(ct_slice, sigma, i)) for i, ct_slice in enumerate(slices)], 0
            ).tolist(),
        ]
        for sigma in (40, 80, 120, 160)
    ]
    publish_results(
        "white_noise",
        f"All {len(slices)} slices of ct/val, at 512 × 512. PSNR is in dB, in the window −160..240 HU, over the whole "
        "slice, averaged over slices. BM3D 4.0.3 and *ours* are told the level. *Blind* is not, and also takes away "
        "the slice's own noise. Coverage is the percentage of pixels above −500 HU inside our interval, "
        "likewise averaged.",
        format_table(
            ["Noise (HU)", "Input", "BM3D", "Ours", "Gain", "Slices won (%)", "Blind", "50%", "90%", "99%"], rows
        ),
    )


if __name__ == "__main__":
    typer.run(main)
