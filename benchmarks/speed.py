"""Time diffpost beside BM3D and BM4D, and each feature beside another checkout. Run it on an idle machine."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from cases import run_bm3d
from common import Array, format_table, measure_seconds, publish_results, write_dicom_series
from volumes import run_bm4d

import diffpost
from diffpost.io.files import read_scans

ROOT, WHITE = Path(__file__).parents[1], diffpost.White(40)
SERIES_LENGTH, SAMPLED_LENGTH, PEER_LENGTH = 32, 8, 8


def compare_with_peers(clean: Array, spacing: tuple[float, float, float]) -> list[list[object]]:
    """Return the time per slice of each job on one series with white noise, and its ratio to each peer's."""
    noisy = diffpost.simulate(clean, WHITE, seed=0)
    denoise = partial(diffpost.denoise, spacing=spacing)
    denoise(noisy[:2])  # Loads the prior
    seconds = {
        "BM3D, mean": np.median([measure_seconds(partial(run_bm3d, hu, WHITE.sigma)) for hu in noisy[::11]]),
        "BM4D, mean": measure_seconds(partial(run_bm4d.func, noisy[:PEER_LENGTH], WHITE.sigma, None)) / PEER_LENGTH,
        "Mean and std, noise estimated": measure_seconds(partial(denoise, noisy), 3) / len(noisy),
        "Mean, std and 8 samples": measure_seconds(partial(denoise, noisy[:SAMPLED_LENGTH], samples=8))
        / SAMPLED_LENGTH,
    }
    peers = list(seconds.values())[:2]
    return [[name, f"{1000 * own:.0f}", *(float(peer / own) for peer in peers)] for name, own in seconds.items()]


def time_features(clean: Array, step: float, checkouts: list[Path]) -> list[dict[str, float]]:
    """Return the result of features.py on DICOM files of `clean` with CT noise, for each of `checkouts`."""
    with tempfile.TemporaryDirectory() as directory:
        write_dicom_series(Path(directory, "noisy"), diffpost.simulate(clean, diffpost.CTNoise(30), seed=0), step)
        for number in range(10 if len(clean) == 1 else 0):
            write_dicom_series(Path(directory, "patients", str(number)), clean + number, patient_id=str(number))
        command = [sys.executable, Path(__file__).with_name("features.py"), directory]
        environments = [os.environ | {"PYTHONPATH": str(checkout.resolve())} for checkout in checkouts]
        return [json.loads(subprocess.check_output(command, env=environment)) for environment in environments]


def main(
    volume: Path,
    baseline: Annotated[Path | None, typer.Option(help="Another checkout, to time in the same run.")] = None,
    peers: Annotated[Path | None, typer.Option(help="The Python that can run peers.py.")] = None,
) -> None:
    """VOLUME is a contiguous 512 × 512 validation volume."""
    (scan,) = read_scans(volume)
    series, step = scan.hu[:SERIES_LENGTH], scan.runs[0].step
    inputs = {
        "128 × 128": series[-1:, 192:320, 128:256],
        "333 × 417": series[-1:, 90:423, 50:467],
        "512 × 512": series[-1:],
        f"{len(series)} of 512 × 512": series,
    }
    columns = [time_features(clean, step, [ROOT, *filter(None, [baseline])]) for clean in inputs.values()]

    def format_cell(name: str, timings: list[dict[str, float]]) -> str:
        if name not in timings[0]:
            return ""
        return f"{timings[0][name]:.3g}" + "".join(f" ({timings[0][name] / other[name]:.2f})" for other in timings[1:])

    names = dict.fromkeys(name for timings in columns for name in timings[0])
    publish_results(
        "speed",
        f"Time for each slice of a contiguous 512 × 512 series with 40 HU of white noise. The mean is timed on "
        f"{len(series)} slices, and BM4D and the samples on {SAMPLED_LENGTH}.",
        format_table(
            ["Job", "ms", "Times faster than BM3D", "Than BM4D"], compare_with_peers(series, (step, *scan.spacing)), 1
        ),
        "Seconds for each feature on DICOM input with CT noise: the fastest of up to 15 calls. Commands include "
        "start-up, files and the report." + " In brackets is the time over the baseline's." * bool(baseline),
        format_table(
            ["Feature", *inputs], [[name, *(format_cell(name, timings) for timings in columns)] for name in names]
        ),
    )
    if peers:
        subprocess.run([peers, Path(__file__).with_name("peers.py")], check=True)


if __name__ == "__main__":
    typer.run(main)
