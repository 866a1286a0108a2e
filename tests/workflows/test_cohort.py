"""`denoise --series all`: each series is committed by itself, failures are recorded, and a run resumes."""

import csv
import json
import random
import shutil
import subprocess
import sys
import time

import nibabel
import numpy as np
import pytest
from commands import launch, run
from dicom_cases import phantom, write_series
from typer.testing import CliRunner

import diffpost
from diffpost.cli import app
from diffpost.workflows import cohort

AFFINE = np.diag([-0.7, -0.7, 2.0, 1.0])
FLAGS = ("--series", "all", "--noise", "white", "--sigma", 30)


def write_nifti(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.T, AFFINE), path)


def write_case(directory, number):
    hu = phantom(2, 32, 32, sigma=30, seed=number)
    if number % 2:
        write_series(directory / f"case_{number:02d}", hu, PatientID=str(number))
    else:
        write_nifti(directory / f"case_{number:02d}/ct.nii.gz", hu.astype(np.int16))


def write_cohort(directory, count, damaged=()):
    for number in range(count):
        write_case(directory, number)
    for number in damaged:
        path = max((directory / f"case_{number:02d}").iterdir())
        path.write_bytes(path.read_bytes()[:-900])
    return directory


def invoke(*arguments):
    return CliRunner().invoke(app, ["denoise", *map(str, (*arguments, *FLAGS))], catch_exceptions=False)


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_commit_times(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.glob("series-*/run.json")}


def read_means(out):
    rows = [row for row in read_rows(out / "series.csv") if row["status"] == "done"]
    return {(row["source"], row["output"]): diffpost.read(next((out / row["output"]).glob("mean*"))).hu for row in rows}


def test_killed_and_resumed_run_equals_an_uninterrupted_one(tmp_path):
    source, expected, actual = write_cohort(tmp_path / "in", 30, damaged=(4, 7)), tmp_path / "a", tmp_path / "b"
    assert invoke(source, "-o", expected).exit_code == 1
    generator, commit_times = random.Random(0), {}
    for _ in range(3):
        command = [sys.executable, "-m", "diffpost", "denoise", source, "-o", actual, *FLAGS]
        process = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
        while process.poll() is None and len(get_commit_times(actual)) < len(commit_times) + 3:
            time.sleep(0.01)
        time.sleep(generator.uniform(0, 0.05))
        process.kill()
        process.wait()
        assert commit_times.items() < get_commit_times(actual).items()
        commit_times = get_commit_times(actual)
    result = invoke(source, "-o", actual)
    assert result.exit_code == 1
    assert commit_times.items() <= get_commit_times(actual).items()
    assert {path.relative_to(actual) for path in actual.rglob("*")} == {
        path.relative_to(expected) for path in expected.rglob("*")
    }
    np.testing.assert_equal(read_means(actual), read_means(expected))
    failures = [row for row in read_rows(actual / "series.csv") if row["status"] != "done"]
    assert sorted(row["source"][:7] for row in failures) == ["case_04", "case_07"]
    assert all(row["source"][:7] in row["error"] for row in failures)
    assert "case_04" in result.output
    assert not any(
        "case_" in path.read_text(encoding="utf-8") for path in [actual / "index.html", *actual.rglob("*.json")]
    )


def test_only_missing_or_changed_series_are_recomputed(tmp_path):
    source, out = write_cohort(tmp_path / "in", 4), tmp_path / "out"

    def get_recomputed(*arguments):
        before = get_commit_times(out)
        assert invoke(source, "-o", out, *arguments).exit_code == 0
        changed = {name for name, _ in get_commit_times(out).items() - before.items()}
        return sorted(row["source"][:7] for row in read_rows(out / "series.csv") if row["output"] in changed)

    assert len(get_recomputed()) == 4
    names = {row["source"]: row["output"] for row in read_rows(out / "series.csv")}
    assert get_recomputed() == []
    write_case(source, 2)
    assert get_recomputed() == ["case_02"]
    (out / names["case_00/ct.nii.gz"] / "std.nii.gz").unlink()
    assert get_recomputed() == ["case_00"]
    write_case(source, 5)  # DICOM, so it is listed before the NIfTI cases
    assert get_recomputed() == ["case_05"]
    assert names.items() < {row["source"]: row["output"] for row in read_rows(out / "series.csv")}.items()
    assert len(get_recomputed("--samples", 1)) == 5
    shutil.rmtree(source / "case_05")
    assert get_recomputed("--samples", 1, "--overwrite") == []
    assert len(get_commit_times(out)) == 4


def test_interrupt_keeps_finished_series(tmp_path, monkeypatch):
    def denoise_twice(*arguments, denoise=cohort.denoise_to_directory, **options):
        if len(get_commit_times(tmp_path / "out")) == 2:
            raise KeyboardInterrupt
        return denoise(*arguments, **options)

    monkeypatch.setattr(cohort, "denoise_to_directory", denoise_twice)
    assert invoke(write_cohort(tmp_path / "in", 3), "-o", tmp_path / "out").exit_code != 0
    assert [row["status"] for row in read_rows(tmp_path / "out/series.csv")] == ["done", "done", "pending"]


def test_output_of_other_inputs_requires_overwrite(tmp_path):
    out = tmp_path / "out"
    for name in ("first", "second"):
        write_nifti(tmp_path / name / f"{name}.nii.gz", phantom(1, 32, 32, sigma=30).astype(np.int16))
    invoke(tmp_path / "first", "-o", out)
    with pytest.raises(diffpost.OutputError, match="other inputs"):
        invoke(tmp_path / "second", "-o", out)
    invoke(tmp_path / "second", "-o", out, "--overwrite")
    assert [(row["source"], row["output"]) for row in read_rows(out / "series.csv")] == [("second.nii.gz", "series-01")]


def test_mask_name_measures_each_case_into_one_table(tmp_path):
    source, out, mask = tmp_path / "in", tmp_path / "out", np.zeros((2, 32, 32), np.uint8)
    mask[:, 12:20, 12:20] = 3
    volumes = {
        name: phantom(2, 32, 32, sigma=30, seed=seed).astype(np.int16) for seed, name in enumerate(["=a", "b", "c"])
    }
    for name, hu in volumes.items():
        write_nifti(source / name / "ct.nii.gz", hu)
        if name != "c":
            write_nifti(source / name / "seg.nii.gz", mask)
    assert invoke(source, "-o", out, "--mask-name", "seg.nii.gz").exit_code == 1
    rows = read_rows(out / "regions.csv")
    assert [(row["source"], row["label"], row["voxel_count"]) for row in rows] == [
        ("'=a/ct.nii.gz", "3", "128"),
        ("b/ct.nii.gz", "3", "128"),
    ]
    assert float(rows[1]["mean_hu"]) == pytest.approx(volumes["b"][mask > 0].mean(), abs=0.1)
    assert "no mask named seg.nii.gz" in read_rows(out / "series.csv")[2]["error"]
    with pytest.raises(diffpost.SettingError, match="--series all"):
        run("denoise", source / "b/ct.nii.gz", "-o", tmp_path / "single", "--mask-name", "seg.nii.gz")


def test_processes_share_whole_series(tmp_path):
    source = write_cohort(tmp_path / "in", 3)
    launch(2, "-m", "diffpost", "denoise", source, "-o", tmp_path / "shared", *FLAGS)
    invoke(source, "-o", tmp_path / "single")
    np.testing.assert_allclose(*(list(read_means(tmp_path / name).values()) for name in ("shared", "single")), atol=1)
    records = [json.loads(path.read_bytes()) for path in tmp_path.glob("shared/*/run.json")]
    assert [record["processes"] for record in records] == [1, 1, 1]
    assert len({record["seed"] for record in records}) == 1
