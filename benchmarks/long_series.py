"""Time and peak memory of `diffpost denoise`, as a series and as a cohort grows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from common import format_table, publish_results, write_dicom_series

from diffpost.io.example import load_example_scan


def measure_command(source: Path, *flags: str) -> list[str]:
    """Return the wall seconds and the peak megabytes of `diffpost denoise` on `source`, in a new process."""
    command = [sys.executable, "-m", "diffpost", "denoise", source, "-o", source.with_name("out"), *flags]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed with wait status {status}")
    return [f"{time.perf_counter() - start_time:.1f}", f"{usage.ru_maxrss / 1024:.0f}"]


def main() -> None:
    hu, rows = load_example_scan().hu[:, 200:328, 130:258], []
    for count in (300, 3000):
        with tempfile.TemporaryDirectory() as directory:
            series = write_dicom_series(Path(directory, "in"), np.broadcast_to(hu, (count, *hu.shape[1:])))
            rows.append([f"A series of {count:,} slices of 128 × 128", *measure_command(series)])
    for count in (250, 1000):
        with tempfile.TemporaryDirectory() as directory:
            for number in range(count):
                write_dicom_series(Path(directory, "in", str(number)), hu[:, 32:96, 32:96], patient_id=str(number))
            cost = measure_command(Path(directory, "in"), "--series", "all")
            rows.append([f"A cohort of {count:,} cases, each one slice of 64 × 64", *cost])
    publish_results(
        "long_series",
        "`diffpost denoise` on DICOM files, one run each, with start-up and reports.",
        format_table(["Input", "Seconds", "Peak memory (MB)"], rows),
    )


if __name__ == "__main__":
    typer.run(main)
