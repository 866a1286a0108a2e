"""Quarter-dose scans from the projection-domain scanner: the noise estimate, accuracy and coverage, beside BM3D."""

import math
from pathlib import Path

import numpy as np
import torch
import typer
from cases import BEST_SCALE, KERNELS, Case, get_bm3d_estimate, make_quarter_dose_case
from common import compute_coverage, format_table, load_validation_slices, publish_results

import diffpost
from diffpost.diffusion.noise import FREQUENCIES, Correlated
from diffpost.evaluation.metrics import compute_psnr


def compute_total_noise(case: Case) -> diffpost.CTNoise:
    """The added noise, which is known, with the slice's own, which is estimated before anything is added."""
    own, added = diffpost.estimate_noise(case.ct_slice.hu, case.ct_slice.spacing), case.noise
    spectra = [torch.tensor(n.spectrum) if n.spectrum else torch.ones_like(FREQUENCIES) for n in (added, own)]
    spectrum = torch.tensor([0.75, 0.25]) @ Correlated(1.0, torch.stack(spectra)).unit_spectrum
    shape = (0.75 + 0.25 * own.unevenness, 0.75 + 0.25 * own.streaks)
    return diffpost.CTNoise(math.hypot(own.sigma, added.sigma), tuple(spectrum.tolist()), *shape)


def measure_case(case: Case) -> list[float]:
    clean, total = case.ct_slice.hu, compute_total_noise(case)
    blind, given, routine, added = (
        diffpost.denoise(case.noisy, spacing=case.ct_slice.spacing, **options)
        for options in ({}, {"noise": total}, {"dose_factor": 4}, {"noise": case.noise})
    )
    images = [case.noisy, get_bm3d_estimate(case), blind.mean, given.mean, routine.mean, added.mean]
    level = blind.noise.sigma / total.sigma
    covered = [compute_coverage(post.interval(0.9), clean) for post in (blind, routine)]
    return [*(compute_psnr(image, clean) for image in images), level, 100.0 * (abs(level - 1) <= 0.1), *covered]


def main(data: Path, per_scan: int = 6) -> None:
    """DATA holds ct/val, of which PER_SCAN evenly spaced slices of each scan are used."""
    cases = [make_quarter_dose_case(ct_slice, i) for i, ct_slice in enumerate(load_validation_slices(data, per_scan))]
    scores, kinds = np.array([measure_case(case) for case in cases]), np.array([case.kind for case in cases])
    groups = {name: kinds == name for name in KERNELS} | {"Both": kinds != ""}
    means = {name: scores[chosen].mean(0).tolist() for name, chosen in groups.items()}
    scales = (BEST_SCALE - 0.1, BEST_SCALE, BEST_SCALE + 0.1)
    tuning = [
        np.mean([compute_psnr(get_bm3d_estimate(cases[i], round(s, 1)), cases[i].ct_slice.hu) for i in (2, 3, 16, 17)])
        for s in scales
    ]
    publish_results(
        "low_dose",
        f"{len(cases)} slices of ct/val, two kernels taking turns, with Poisson and electronic noise from "
        "filtered back-projection, scaled to √3 times each slice's own estimated noise. The prior was trained on "
        "neither kernel, nor on this scanner. PSNR is in dB against the original, whose own noise counts as error. "
        f"BM3D has the true spectrum, and {BEST_SCALE} times the true level: on four of the slices it scores "
        f"{', '.join(f'{db:.2f} at {s:.1f}' for db, s in zip(tuning, scales, strict=True))}.",
        format_table(
            ["Kernel", "Input", "BM3D", "Blind", "Told the total noise", "Blind, F = 4", "Told the added noise"],
            [[name, *row[:6]] for name, row in means.items()],
        ),
        format_table(
            ["Kernel", "Estimated level / total", "Slices within 10% (%)", "90% covers, blind", "90% covers, F = 4"],
            [[name, *row[6:]] for name, row in means.items()],
        ),
    )


if __name__ == "__main__":
    typer.run(main)
