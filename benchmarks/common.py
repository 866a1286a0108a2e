"""What the benchmarks share: the data, the measures, and the results files."""

import platform
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pydicom
import torch
from cpuinfo import get_cpu_info
from numpy.typing import NDArray
from pydicom.data import get_testdata_file
from pydicom.uid import generate_uid

from diffpost.io.files import read_scans
from diffpost.volume.scan import Slice, select_spaced_indices
from diffpost.volume.units import BODY_THRESHOLD_HU

Array = NDArray[np.float32]


def load_validation_slices(data: Path, per_scan: int | None = None, split: str = "val") -> list[Slice]:
    """Every slice of ct/val, or `per_scan` evenly spaced ones from every scan."""
    return [
        scan.slice(i)
        for scan in read_scans(data / "ct" / split)
        for i in select_spaced_indices(len(scan), per_scan or len(scan))
    ]


def compute_coverage(bounds: tuple[Array, Array], clean: Array) -> float:
    """The percentage of body pixels that lie within their bounds."""
    return float(100 * np.mean(((bounds[0] <= clean) & (clean <= bounds[1]))[clean > BODY_THRESHOLD_HU]))


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """The median wall time of `function`."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return float(np.median(times))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], digits: int = 2) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(f"{c:.{digits}f}" if isinstance(c, float) else str(c) for c in row) + " |" for row in lines
    )


def publish_results(name: str, *parts: str) -> None:
    """Print `parts` with a line about this machine, and keep them in results/`name`.md."""
    cpu = get_cpu_info()
    machine = (
        f"Measured on {torch.get_num_threads()} of the cores of an {cpu['brand_raw']} "
        f"{'with' if 'avx512_bf16' in cpu['flags'] else 'without'} bfloat16, "
        f"with torch {torch.__version__} on {platform.system()}."
    )
    text = "\n\n".join([*parts, machine]) + "\n"
    print(text)
    (Path(__file__).parent / "results" / f"{name}.md").write_text(text, encoding="utf-8")


def write_dicom_series(directory: Path, hu: Array, step: float = 2.0, patient_id: str = "0") -> Path:
    """Write `hu`, [n, h, w], as one axial series with the header of pydicom's CT example, and return `directory`."""
    directory.mkdir(parents=True)
    dataset = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
    dataset.remove_private_tags()
    dataset.PatientID, dataset.SeriesInstanceUID, dataset.PixelSpacing = patient_id, generate_uid(), [0.7, 0.7]
    dataset.RescaleIntercept, (dataset.Rows, dataset.Columns) = 0, hu.shape[1:]
    for index, image in enumerate(hu):
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        dataset.InstanceNumber, dataset.ImagePositionPatient = index + 1, [0, 0, step * index]
        dataset.PixelData = image.round().astype("<i2").tobytes()
        dataset.save_as(directory / f"{index:04d}.dcm")
    return directory
