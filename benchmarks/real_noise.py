"""The default settings on scans with their real noise, which have no clean reference."""

from pathlib import Path

import numpy as np
import torch
import typer
from common import Array, format_table, load_validation_slices, publish_results
from scipy import ndimage

import diffpost
from diffpost.evaluation.metrics import find_largest_component
from diffpost.io.files import read_scans
from diffpost.volume.scan import Scan, Slice


def measure_noise_index(hu: Array, soft: np.ndarray) -> float:
    """Return the global noise index in HU: the mode of the standard deviation in 7 x 7 windows of soft tissue."""
    mean, square = (ndimage.uniform_filter(values, (0, 7, 7)) for values in (hu.astype(float), hu.astype(float) ** 2))
    counts, edges = np.histogram(np.log(np.maximum(square - mean**2, 1e-4))[soft] / 2, np.arange(-2, 6, 0.02))
    return float(np.exp(edges[ndimage.gaussian_filter1d(counts.astype(float), 3).argmax()] + 0.01))


def measure_changes(hu: Array, mean: Array) -> tuple[float, ...]:
    """Return the noise before and after, the shifts of tissue, air and gas (HU), and the edge contrast lost (%)."""
    smooth, removed = ndimage.gaussian_filter(hu, (0, 2, 2)), hu - mean
    body = np.stack([ndimage.binary_fill_holes(find_largest_component(image > -500)) for image in smooth])
    ranges = [(-1000, -500), (-1010, -930), (-930, -500), (-200, -30), (-30, 300)]
    dark, *inside = ((smooth > low) & (smooth < high) for low, high in ranges)
    tissues = [dark, *(tissue & body for tissue in inside[:2]), *inside[2:]]
    interiors = [ndimage.binary_erosion(tissue, np.ones((1, 7, 7))) for tissue in tissues]
    air, gas, *shifts = (abs(float(removed[part].mean())) if part.sum() > 5000 else 0.0 for part in interiors)
    # Blurring takes from the bright side of an edge and gives to the dark. Only strong edges count, since at
    # weak ones the map of sides is itself made of the noise.
    side = ndimage.gaussian_filter(mean, (0, 1, 1)) - ndimage.gaussian_filter(mean, (0, 3, 3))
    edges = np.abs(side) > 30
    lost = float((removed * side)[edges].sum() / (side**2)[edges].sum())
    soft = interiors[3] | interiors[4]
    return measure_noise_index(hu, soft), measure_noise_index(mean, soft), max(shifts), air, gas, 100 * lost


def measure_insert_level(scan: Scan) -> tuple[float, float]:
    """Return the estimated and the measured standard deviation in the uniform insert of a phantom's first slice."""
    hu, box = scan.pixels(0), np.s_[280:300, 245:265]  # Later slices have streaks there
    noise, insert = diffpost.estimate_noise(scan).on(torch.from_numpy(hu), scan.spacing).crop(box), hu[box]
    plane = np.column_stack([np.ones(400), *np.indices((20, 20)).reshape(2, -1)])  # Shading is not noise
    (residual,) = np.linalg.lstsq(plane, insert.ravel())[1]
    return noise.sigma * float(noise.level.mean()), float(np.sqrt(residual / 397))


def measure_air_errors(ct_slice: Slice, sigma: float, floor: float) -> list[float]:
    """Return the mean error in air of a simulated scan clipped at `floor`, and that of its posterior mean."""
    air = ndimage.binary_erosion((ndimage.gaussian_filter(ct_slice.hu, 2) < -950) & ~ct_slice.padding, np.ones((7, 7)))
    noisy = diffpost.simulate(ct_slice.hu, diffpost.CTNoise(sigma), spacing=ct_slice.spacing, seed=0)
    noisy = np.where(ct_slice.padding, noisy, noisy.clip(min=floor))
    return [
        float((image - ct_slice.hu)[air].mean())
        for image in (noisy, diffpost.denoise(noisy, spacing=ct_slice.spacing).mean)
    ]


def main(data: Path, out: Path) -> None:
    """DATA holds noisy/ and ct/val. OUT gets a report for each scan."""
    rows, phantoms = [], []
    for scan in read_scans(data / "noisy"):
        post = diffpost.denoise(scan, samples=1, seed=0)
        post.save(out / scan.patient, overwrite=True)
        rows.append([scan.patient, post.noise.sigma, *measure_changes(scan.hu, post.mean)])
        phantoms += [[scan.patient, *measure_insert_level(scan)]] if scan.patient.startswith("phantom") else []
    slices = load_validation_slices(data, 3)
    air = [
        [
            sigma,
            *np.mean([measure_air_errors(s, sigma, -np.inf) + measure_air_errors(s, sigma, -1024) for s in slices], 0),
        ]
        for sigma in (30, 55, 95)
    ]
    publish_results(
        "real_noise",
        "No options. σ is the estimated level. *Before* and *after* are the mode of the standard deviation in 7 × 7 "
        "windows of soft tissue. *Tissue* is the largest change in the mean of the interior of lung, fat or other "
        "soft tissue; *air* is that of all below −500 HU, and *gas* that of the gas in the body, or 0 if there is "
        "little. *Edges* regresses the removed image on the band-passed anatomy at strong edges: the fraction of "
        "their contrast that was removed.",
        format_table(
            ["Scan", "σ (HU)", "Before (HU)", "After (HU)", "Tissue (HU)", "Air (HU)", "Gas (HU)", "Edges (%)"], rows
        ),
        "The local level in the first slice of each phantom, against 20 × 20 pixels of its insert less a plane:",
        format_table(["Scan", "Estimated (HU)", "In the insert (HU)"], phantoms),
        f"The mean error of air in HU, where the truth is known: {len(slices)} slices of ct/val with CT noise added, "
        "as they are and clipped at −1024 HU.",
        format_table(["Noise (HU)", "Input", "Ours", "Clipped input", "Ours, of that"], air),
    )


if __name__ == "__main__":
    typer.run(main)
