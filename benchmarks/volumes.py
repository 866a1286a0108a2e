"""The shipped prior on contiguous validation volumes, beside BM4D and a baseline prior."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, NamedTuple

import bm4d
import numpy as np
import torch
import typer
from cases import cache_on_disk
from common import Array, compute_coverage, format_table, publish_results

import diffpost
from diffpost.ct.denoiser_input import prepare_slab_input
from diffpost.evaluation.metrics import compute_psnr
from diffpost.io.files import read_scans
from diffpost.volume.arrays import from_array
from diffpost.volume.scan import Scan
from diffpost.volume.units import BODY_THRESHOLD_HU

SLICE_COUNT, SIDE = 12, 192
STEP_GROUPS = {"up to 1.6 mm": (0, 1.6), "2 to 3 mm": (1.6, 3.0), "over 3 mm": (3.0, np.inf)}
SPHERE_CONTRAST_HU, SPHERE_DIAMETERS_MM, SPHERE_PITCH_MM = 20, (5, 10), 24
Prior = diffpost.Denoiser


class Crop(NamedTuple):
    """The middle slices of a volume, around the centre of the body."""

    patient: str
    hu: Array
    spacing: tuple[float, float, float]


def crop_volume(scan: Scan) -> Crop:
    hu = np.stack([scan.pixels((len(scan) - SLICE_COUNT) // 2 + index) for index in range(SLICE_COUNT)])
    centre = np.argwhere(hu[SLICE_COUNT // 2] > BODY_THRESHOLD_HU).mean(0).astype(int)
    top, left = np.clip(centre - (SIDE // 2, SIDE * 3 // 4), 0, np.subtract(hu.shape[1:], SIDE))
    return Crop(scan.patient, hu[:, top : top + SIDE, left : left + SIDE], (scan.runs[0].step, *scan.spacing))


def add_white_noise(hu: Array, sigma: int) -> Array:
    return hu + np.random.default_rng(sigma).normal(0, sigma, hu.shape).astype(np.float32)


@cache_on_disk
def run_bm4d(noisy: Array, sigma: float, power: Array | None) -> Array:
    """Return BM4D's estimate in HU, given the noise's level and its 3-D power spectrum of mean 1 (None is white)."""
    psd = sigma / 400 if power is None else (power * noisy.size * (sigma / 400) ** 2).transpose(1, 2, 0)
    return (400 * bm4d.bm4d((noisy.transpose(1, 2, 0) + 160) / 400, psd) - 160).transpose(2, 0, 1).astype(np.float32)


@cache_on_disk
def simulate_quarter_dose(crop: Crop) -> tuple[Array, float, Array]:
    """Return the crop at a quarter of its dose, and the level and 3-D power spectrum of the added noise."""
    scan, own = from_array(crop.hu, crop.spacing), diffpost.estimate_noise(crop.hu, crop.spacing)
    slices = [scan.slice(index) for index in range(SLICE_COUNT)]
    y, noise = prepare_slab_input(slices, own, range(SLICE_COUNT), crop.spacing[0], torch.device("cpu"))
    impulse = torch.zeros_like(y)
    impulse[SLICE_COUNT // 2, 0, SIDE // 2, SIDE // 2] = 1
    power = torch.fft.fftn(noise.colour(impulse)[:, 0]).abs().square().numpy()
    noisy = diffpost.simulate(scan, dose_factor=0.25, seed=0)
    return noisy, float((noisy - crop.hu)[crop.hu > BODY_THRESHOLD_HU].std()), power / power.mean()


def measure_accuracy(crop: Crop, priors: list[Prior]) -> dict[str, list[float]]:
    """Return the PSNR of the input, BM4D, each prior, and the last prior on single slices, for each noise."""
    white, (low_dose, sigma, power) = add_white_noise(crop.hu, 80), simulate_quarter_dose(crop)
    cases = {
        "White, 80 HU": (white, run_bm4d(white, 80, None), {"noise": diffpost.White(80)}),
        "Quarter dose": (low_dose, run_bm4d(low_dose, sigma, power), {"dose_factor": 4}),
    }
    scores = {}
    for name, (noisy, peer, options) in cases.items():
        means = [diffpost.denoise(noisy, spacing=crop.spacing, prior=prior, **options).mean for prior in priors]
        single = diffpost.denoise(noisy, spacing=crop.spacing[1:], prior=priors[-1], **options).mean
        scores[name] = [
            np.mean(list(map(compute_psnr, x, crop.hu, strict=True))) for x in (noisy, peer, *means, single)
        ]
    return scores


def measure_kept_contrast(crop: Crop, diameter: float, prior: Prior) -> list[float]:
    """Return the percentage of contrast kept by each dark sphere of a grid that lies in uniform soft tissue."""
    z, y, x = np.meshgrid(
        *(np.arange(n) * step for n, step in zip(crop.hu.shape, crop.spacing, strict=True)), indexing="ij"
    )
    offsets = [z - z.max() / 2, *(axis % SPHERE_PITCH_MM - SPHERE_PITCH_MM / 2 for axis in (y, x))]
    subsamples = np.stack(np.meshgrid(*[(-1 / 3, 0, 1 / 3)] * 3), -1).reshape(-1, 3) * crop.spacing
    occupancy = np.mean(
        [sum((o + d) ** 2 for o, d in zip(offsets, shift, strict=True)) <= diameter**2 / 4 for shift in subsamples], 0
    )
    lesions, noisy = (-SPHERE_CONTRAST_HU * occupancy).astype(np.float32), add_white_noise(crop.hu, 40)
    absent, present = (
        diffpost.denoise(hu, diffpost.White(40), spacing=crop.spacing, prior=prior).mean
        for hu in (noisy, noisy + lesions)
    )
    cells = np.where(occupancy >= 0.5, y // SPHERE_PITCH_MM * 100 + x // SPHERE_PITCH_MM, -1)
    masks = [cells == cell for cell in np.unique(cells)[1:]]
    return [
        100 * (present - absent)[mask].mean() / lesions[mask].mean()
        for mask in masks
        if 0 < crop.hu[mask].mean() < 200 and crop.hu[mask].std() < 35
    ]


def main(
    volumes: Path,
    baseline: Annotated[Path | None, typer.Option(help="Another prior to measure in the same run.")] = None,
) -> None:
    """VOLUMES holds the validation volumes, as .npz files with a step."""
    crops = [crop_volume(scan) for scan in read_scans(volumes)]
    priors = [diffpost.load_prior(source) for source in [*filter(None, [baseline]), None]]
    names, accuracy_rows = ["Baseline", "Ours"][-len(priors) :], []
    for group, (lower, upper) in STEP_GROUPS.items():
        scores = [measure_accuracy(crop, priors) for crop in crops if lower < round(crop.spacing[0], 2) <= upper]
        accuracy_rows += [
            [group, len(scores), noise, *np.mean([s[noise] for s in scores], 0).tolist()] for noise in scores[0]
        ]
    thin_crops, contrast_rows = [crop for crop in crops if crop.spacing[0] <= 2], []
    for diameter in SPHERE_DIAMETERS_MM:
        kept = [
            [value for crop in thin_crops for value in measure_kept_contrast(crop, diameter, prior)] for prior in priors
        ]
        contrast_rows.append([f"{diameter} mm", len(kept[0]), *np.mean(kept, 1).tolist()])
    coverage_rows = []
    for sigma in (40, 120):
        for name, prior in zip(names, priors, strict=True):
            by_patient = defaultdict(list)
            for crop in crops:
                post = diffpost.denoise(
                    add_white_noise(crop.hu, sigma), diffpost.White(sigma), spacing=crop.spacing, prior=prior
                )
                by_patient[crop.patient].append(compute_coverage(post.interval(0.9), crop.hu))
            values = np.array([np.mean(own) for own in by_patient.values()])
            within = f"{np.sum(abs(values - 90) <= 3)} of {len(values)}"
            coverage_rows.append([f"{sigma} HU", name, *np.quantile(values, [0, 0.5, 1]).tolist(), within])
    publish_results(
        "volumes",
        f"The middle {SLICE_COUNT} slices of each of {len(crops)} validation volumes, cropped to {SIDE} × {SIDE} in "
        "the body. PSNR is in dB, in the window −160..240 HU, against the original, averaged over slices and volumes. "
        "The quarter dose is from `simulate`, with each volume's own slice correlation; we estimate that noise and "
        "use `dose_factor=4`, and BM4D 4.2.5 is given the level and the 3-D spectrum of the added noise. White noise "
        "is given to every method.",
        format_table(["Slice step", "Volumes", "Noise", "Input", "BM4D", *names, "Ours, slices alone"], accuracy_rows),
        f"The percentage of contrast that the mean keeps of spheres of −{SPHERE_CONTRAST_HU} HU in uniform soft "
        f"tissue, under 40 HU of white noise, in the {len(thin_crops)} volumes with a step of up to 2 mm:",
        format_table(["Diameter", "Spheres", *names], contrast_rows, 1),
        "The percentage of body pixels inside the 90% interval under white noise, for each patient:",
        format_table(["Noise", "Prior", "Lowest", "Median", "Highest", "Patients within 87 to 93%"], coverage_rows, 1),
    )


if __name__ == "__main__":
    typer.run(main)
