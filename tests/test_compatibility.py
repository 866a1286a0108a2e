"""Files saved by diffpost 0.2.0 still open, and deterministic results are unchanged.

Version 0.2.0 wrote everything in fixtures/release-0.2.0, from the synthetic slices in inputs.safetensors.
Never regenerate these fixtures with a later version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

import diffpost
from diffpost.cli import app
from diffpost.errors import OutputError

RELEASE = Path(__file__).parent / "fixtures/release-0.2.0"
INPUTS = load_file(RELEASE / "inputs.safetensors")  # "reference" and "noisy": int16 HU, [4, 64, 64]
GOLDEN = load_file(RELEASE / "golden.safetensors")  # Mean, std, lower and upper of GOLDEN_INPUT, for each case
GOLDEN_INPUT = INPUTS["noisy"][0, 20:50, 4:50]
TOLERANCE_HU = 0.01
WHITE_FLAGS = ("--noise", "white", "--sigma", 40)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_slices(directory, slices):
    directory.mkdir()
    for index, hu in enumerate(slices):
        np.save(directory / f"patient{index}.npy", hu)
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def overwrite_output(output_directory):
    """Denoise two 16 x 16 slices into a copy of output-single or output-series. The stored slices are 24 x 24."""
    cohort = write_slices(output_directory.with_name("cohort"), INPUTS["noisy"][:2, 24:40, 24:40])
    source = [cohort, "--series", "all"] if output_directory.name == "output-series" else [cohort / "patient0.npy"]
    run_command("denoise", *source, "-o", output_directory, "--overwrite", "--prior", RELEASE / "prior", *WHITE_FLAGS)


@pytest.fixture(scope="module")
def prior():
    return diffpost.load_prior(RELEASE / "prior", "cpu", torch.float32)


@pytest.mark.parametrize(
    ("case", "options", "level"),
    [
        ("white", {"noise": diffpost.White(40)}, 0.9),
        ("white-dose", {"noise": diffpost.White(40), "dose_factor": 4}, 0.9),
        ("ct", {"noise": diffpost.CTNoise(40)}, 0.9),
        ("calibrated", {"noise": diffpost.White(40), "calibration": RELEASE / "calibration-white"}, 0.7),
    ],
)
def test_mean_std_and_interval_match_golden(prior, case, options, level, monkeypatch):
    # With a dose factor, 0.2.0 subtracted all of the reference noise. That fraction is the only intended difference.
    monkeypatch.setattr("diffpost.inference.slab_sampling.REPRODUCED_REFERENCE_FRACTION", 1.0)
    posterior = diffpost.denoise(GOLDEN_INPUT, prior=prior, spacing=0.7, **options)
    actual = np.stack([posterior.mean, posterior.std, *posterior.interval(level)])
    np.testing.assert_allclose(actual, GOLDEN[case], rtol=0, atol=TOLERANCE_HU)


def test_refitted_calibration_factors_match_golden(prior):
    calibration = diffpost.calibrate(
        list(INPUTS["reference"]), list(INPUTS["noisy"]), noise=diffpost.White(40), risk=0.3, prior=prior, seed=0
    )
    assert calibration.factors == pytest.approx(diffpost.load_calibration(RELEASE / "calibration-white").factors)


@pytest.mark.parametrize(("name", "flags"), [("white", WHITE_FLAGS), ("ct", ()), ("ct-sigma", ("--sigma", 40))])
def test_saved_calibration_scales_the_interval(name, flags, tmp_path):
    calibration_directory = RELEASE / f"calibration-{name}"
    (factor,) = json.loads((calibration_directory / "calibration.json").read_text())["factors"]
    np.save(tmp_path / "noisy.npy", INPUTS["noisy"][1])
    command = ("denoise", tmp_path / "noisy.npy", "--prior", RELEASE / "prior", *flags)
    run_command(*command, "-o", tmp_path / "calibrated", "--calibration", calibration_directory)
    run_command(*command, "-o", tmp_path / "uncalibrated", "--interval", 0.7)
    calibrated_width, uncalibrated_width = (
        np.load(tmp_path / output / "upper.npy") - np.load(tmp_path / output / "lower.npy")
        for output in ("calibrated", "uncalibrated")
    )
    np.testing.assert_allclose(calibrated_width, factor * uncalibrated_width, rtol=0, atol=TOLERANCE_HU)


def test_interrupted_run_resumes_with_its_original_command(tmp_path):
    run_directory = shutil.copytree(RELEASE / "unfinished-run", tmp_path / "run")
    data_directory = write_slices(tmp_path / "reference", INPUTS["reference"])
    flags = ("--preset", "tiny", "--set", "network.widths=[4,4]", "--steps", 6, "--checkpoint-every", 4)
    assert "resuming from step 4" in run_command("train", data_directory, "-o", run_directory, *flags)
    assert json.loads((run_directory / "config.json").read_text())["training"]["step"] == 6


@pytest.mark.parametrize(("name", "series_count"), [("output-single", 1), ("output-series", 2)])
def test_saved_output_directory_is_overwritten(name, series_count, tmp_path):
    output_directory = shutil.copytree(RELEASE / name, tmp_path / name)
    overwrite_output(output_directory)
    assert [np.load(path).shape for path in output_directory.rglob("mean.npy")] == [(16, 16)] * series_count
    assert not list(output_directory.rglob("sample-*"))


@pytest.mark.parametrize(
    ("name", "foreign_path"),
    [("output-single", "notes.txt"), ("output-series", "notes.txt"), ("output-series", "series-02/notes.txt")],
)
def test_saved_output_directory_with_foreign_file_is_not_overwritten(name, foreign_path, tmp_path):
    output_directory = shutil.copytree(RELEASE / name, tmp_path / name)
    (output_directory / foreign_path).write_text("not written by diffpost")
    expected_files = read_files(output_directory)
    with pytest.raises(OutputError, match=Path(foreign_path).parts[0]):
        overwrite_output(output_directory)
    assert read_files(output_directory) == expected_files
