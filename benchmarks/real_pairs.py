"""Real quarter-dose scans against their full-dose scans: accuracy, coverage, simulation and the noise estimate."""

from pathlib import Path

import numpy as np
import torch
import typer
from common import Array, compute_coverage, format_table, publish_results
from scipy import ndimage

import diffpost
from diffpost.ct.blocks import BAND_AVERAGING, BAND_SIZES, extract_blocks, measure_blocks, transform_blocks
from diffpost.ct.estimation import select_flat_blocks
from diffpost.ct.maps import SOFT_TISSUE
from diffpost.evaluation.metrics import compute_psnr
from diffpost.volume.scan import Scan
from diffpost.volume.units import BODY_THRESHOLD_HU

NOMINAL_VARIANCE_RATIO = 3.0  # Added over full-dose variance at a quarter dose, for quantum noise alone
RATIO_BANDS = slice(4, 8)  # 0.22 to 0.41 cycles per pixel, where flat blocks hold little anatomy
LEVEL_SMOOTHING = 10  # Pixels


def measure_variance_ratio(full: Scan, added: Array) -> float:
    """Return the energy of the `added` noise over that of `full`, in `RATIO_BANDS` of the flat blocks of `full`."""
    energies = torch.zeros(2)
    for images in torch.from_numpy(np.stack([full.hu, added], 1)):
        corners = select_flat_blocks(measure_blocks(images[0], full.spacing)).corners
        power = torch.stack([transform_blocks(extract_blocks(image, corners)).square().sum(0) for image in images])
        energies += (power @ BAND_AVERAGING * BAND_SIZES)[:, RATIO_BANDS].sum(1)
    return float(energies[1] / energies[0])


def measure_level_error(quarter: Scan, noise: diffpost.CTNoise, added: Array, soft_tissue: np.ndarray) -> float:
    """Return the standard deviation, in %, of ln(estimated level / local RMS of `added`) in `soft_tissue`."""
    noises = [noise.on(hu, quarter.spacing, index) for index, hu in enumerate(torch.from_numpy(quarter.hu))]
    estimated = np.stack([local.sigma * local.level[0, 0].numpy() for local in noises])
    actual = np.sqrt(ndimage.gaussian_filter(added**2, (0, LEVEL_SMOOTHING, LEVEL_SMOOTHING)))
    return float(100 * np.log(estimated[soft_tissue] / actual[soft_tissue]).std())


def estimate_true_error(mean: Array, full: Array, added: Array, variance_ratio: float) -> float | str:
    """Return the RMS error of `mean` against the noise-free image, in HU, or a dash if its square is negative."""
    target = full - added / variance_ratio  # Its noise is uncorrelated with that of full + added
    target_variance = np.mean(added**2) * (1 / variance_ratio + 1 / variance_ratio**2)
    squared_error = float(np.mean((mean - target) ** 2) - target_variance)
    return squared_error**0.5 if squared_error >= 0 else "–"


def measure_pair(full_scan: Scan, quarter_scan: Scan, prior: str | None) -> tuple[list[object], list[object]]:
    """Return one row of the accuracy table and one of the table of true errors."""
    full, quarter = full_scan.hu, quarter_scan.hu
    added, body, smoothed = quarter - full, full > BODY_THRESHOLD_HU, ndimage.gaussian_filter(full, (0, 2, 2))
    soft_tissue = (smoothed > SOFT_TISSUE[0]) & (smoothed < SOFT_TISSUE[1])
    default, restored = (diffpost.denoise(quarter_scan, prior=prior, dose_factor=factor) for factor in (None, 4))
    simulated = diffpost.simulate(full_scan, dose_factor=0.25, seed=0) - full
    accuracy = [
        *(
            float(np.mean(list(map(compute_psnr, hu, full, strict=True))))
            for hu in (quarter, default.mean, restored.mean)
        ),
        compute_coverage(restored.interval(0.9), full),
        float(simulated[body].std() / added[body].std()),
        measure_level_error(quarter_scan, default.noise, added, soft_tissue),
    ]
    measured_ratio = measure_variance_ratio(full_scan, added)
    nominal_error, measured_error = (
        estimate_true_error(default.mean[soft_tissue], full[soft_tissue], added[soft_tissue], ratio)
        for ratio in (NOMINAL_VARIANCE_RATIO, measured_ratio)
    )
    predicted_error = float(np.sqrt(np.mean(default.std[soft_tissue] ** 2)))
    return accuracy, [predicted_error, nominal_error, measured_ratio, measured_error]


def main(data: Path, prior: str | None = None) -> None:
    """DATA holds pairs/full and pairs/quarter."""
    accuracy_rows, error_rows = [], []
    for path in sorted((data / "pairs" / "full").glob("*.npz")):
        full, quarter = diffpost.read(path), diffpost.read(data / "pairs" / "quarter" / path.name)
        name = path.stem.removeprefix("mayo_").replace("__", " ")
        accuracy, errors = measure_pair(full, quarter, prior)
        accuracy_rows.append([name, len(full), *accuracy])
        error_rows.append([name, *errors])
    publish_results(
        "real_pairs",
        "Isolated 3 mm slices of two patients from the 2016 NIH-AAPM-Mayo Clinic Low Dose CT Grand Challenge "
        "(C. McCollough, Mayo Clinic), with a soft (B30) and a sharp (D45) kernel. The quarter dose was made by "
        "inserting noise into the projections of the full-dose scan. No prior was trained on them, and no constant "
        "was fitted to them; they were used to find which effects the noise model lacked. PSNR is in dB against the "
        "full-dose scan, in the window −160 to 240 HU, averaged over slices. *Covers* is the percentage of full-dose "
        "pixels above −500 HU inside the 90% interval of `dose_factor=4`. *Simulated* is the standard deviation of "
        "the noise that `simulate(dose_factor=0.25)` adds to those pixels, over that of the real added noise. "
        "*Level map* is the standard deviation in soft tissue of the logarithm of the estimated level over the "
        "local level of the real added noise.",
        format_table(
            ["Scan", "Slices", "Input", "Default", "F = 4", "Covers (%)", "Simulated", "Level map (%)"], accuracy_rows
        ),
        "The default posterior is of the noise-free image, which no scan shows. But if the quarter-dose scan is "
        "f + a, and a has k times the noise variance of f, then the noise of f − a/k is independent of it and has a "
        "known variance. That gives the true RMS error of the mean in soft tissue, to compare with the RMS of `std`. "
        "Quantum noise alone has k = 3. Electronic noise raises k, so it is also measured, in flat blocks at 0.22 to "
        "0.41 cycles per pixel. With the sharp kernel the noise is so much larger than the error that the result "
        "depends mostly on k; a dash marks a negative squared error.",
        format_table(
            ["Scan", "Predicted (HU)", "True, k = 3 (HU)", "Measured k", "True, measured k (HU)"], error_rows, 1
        ),
    )


if __name__ == "__main__":
    typer.run(main)
