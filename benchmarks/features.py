"""Time each feature through Python and the command line, and print the seconds as JSON.

It uses public names only, so speed.py can run it against any version of diffpost on PYTHONPATH.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import typer

import diffpost

WHITE, HEAVY_TAILED = diffpost.White(40), diffpost.StudentT(23.1, 3)
MIN_TOTAL_SECONDS, MAX_REPEAT_COUNT = 1.5, 15


def measure_fastest(function: Callable[[], object]) -> float:
    """Return the shortest wall time of `function`, repeated until the repeats take `MIN_TOTAL_SECONDS`."""
    times: list[float] = []
    while sum(times) < MIN_TOTAL_SECONDS and len(times) < MAX_REPEAT_COUNT:
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return min(times)


def run_command(*arguments: object) -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "diffpost", *map(str, arguments), "-o", "out"]
        subprocess.run(command, check=True, capture_output=True, cwd=directory)


def iterate_features(directory: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield the name and the call of each feature on the DICOM series in `directory`. Slow ones skip large inputs."""
    series, patients = directory / "noisy", directory / "patients"
    scan = diffpost.read(series)
    noisy, is_single, white_flags = scan.hu, len(scan) == 1, ("--noise", "white", "--sigma", 40)
    denoise = partial(diffpost.denoise, noisy if is_single else scan)
    yield "`read`", lambda: diffpost.read(series).hu
    yield "`estimate_noise`", partial(diffpost.estimate_noise, noisy if is_single else scan)
    yield "`denoise`, noise estimated", denoise
    yield "`simulate`", partial(diffpost.simulate, scan, dose_factor=0.25)
    if is_single:
        yield "`denoise`, noise given", partial(denoise, WHITE)
        yield "`denoise`, 8 samples", partial(denoise, samples=8)
        yield "`calibrate`, 10 patients", partial(diffpost.calibrate, patients, noise=WHITE)
        yield "`evaluate`, no lesions", partial(diffpost.evaluate, scan, noise=WHITE, lesions=0)
        yield "`Posterior.save`", partial(diffpost.denoise(scan).save, directory / "saved", overwrite=True)
    else:
        yield "`diffpost simulate`", partial(run_command, "simulate", series, "--dose-factor", 0.25)
        yield "`diffpost evaluate`, no lesions", partial(run_command, "evaluate", series, *white_flags, "--lesions", 0)
    if noisy.size < 50_000:
        yield "`denoise`, Student-t noise", partial(denoise, HEAVY_TAILED, samples=4)
    yield "`diffpost denoise`", partial(run_command, "denoise", series)


def main(directory: Path) -> None:
    """DIRECTORY holds the DICOM series noisy/ and, for a single slice, patients/."""
    warnings.simplefilter("ignore")
    diffpost.denoise(np.random.default_rng(0).normal(40, 40, (64, 64)), WHITE)  # Loads the prior
    print(json.dumps({name: measure_fastest(function) for name, function in iterate_features(directory)}))


if __name__ == "__main__":
    typer.run(main)
