import csv
import json

import numpy as np
import pytest
from commands import launch, run
from dicom_cases import phantom, write_series
from scipy import ndimage, stats

import diffpost
from diffpost import InputError, SettingError, White
from diffpost.diffusion.exact import Mixture
from diffpost.evaluation.pairing import SeedScope, derive_seed
from diffpost.io.example import load_example_scan
from diffpost.io.files import SkippedScanWarning

PSNR, DETECTABILITY, CONTRAST_KEPT = "PSNR (dB)", "detectability d′", "lesion contrast kept (%)"
GAUSSIAN_PRIOR = Mixture((1.0,), (0.5,), (0.1,))  # 40 ± 40 HU


@pytest.fixture(scope="module")
def liver():
    return load_example_scan().hu[:, 176:336, 96:256]


def read_values(directory):
    rows = json.loads((directory / "table.json").read_text(encoding="utf-8"))
    return {(row["method"], row["measure"], row["group"]): row["value"] for row in rows}


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_linear_methods_get_closed_form_scores():
    flat = [np.full((200, 200), 60.0 + 20 * i) for i in range(2)]
    methods = {"blur": lambda hu, noise: ndimage.uniform_filter(hu, 3), "bright": lambda hu, noise: hu + 5}
    result = diffpost.evaluate(flat, noise=White(20), prior=GAUSSIAN_PRIOR, methods=methods, lesions=100, seed=0)
    assert result.record["lesion_sites"] == 100
    assert result.value("input", PSNR) == pytest.approx(20 * np.log10(400 / 20), abs=0.1)
    assert result.value("blur", "RMSE (HU)") == pytest.approx(20 / 3, rel=0.03)
    assert result.value("bright", "bias (HU)", "soft tissue") == pytest.approx(5, abs=0.2)
    assert result.value("input", "noise power (HU² mm²)", "0.30 cycles/mm") == pytest.approx(400 * 0.49, rel=0.1)
    assert result.value("bright", CONTRAST_KEPT, "3 mm, 10 HU") == pytest.approx(100, abs=0.1)
    assert result.value("diffpost", CONTRAST_KEPT, "3 mm, 10 HU") == pytest.approx(80, abs=0.1)
    assert result.value("blur", CONTRAST_KEPT, "3 mm, 10 HU") < 90
    disc = ndimage.gaussian_filter(1.0 * (0.7 * np.hypot(*np.mgrid[-20:20, -20:20]) <= 5), 0.6)
    assert result.value("input", DETECTABILITY, "10 mm, 20 HU") == pytest.approx(np.linalg.norm(disc), rel=0.25)
    assert result.value("diffpost", "region's 90% interval covers (%)", "10 mm, 20 HU") == pytest.approx(90, abs=8)
    assert result.get_difference("blur", "input", DETECTABILITY, "5 mm, 20 HU").value == pytest.approx(0, abs=0.25)
    assert (
        "100% of the input's: not significantly different for 3, too high to compare (above 5) for 6"
        in result.summary[0]
    )
    assert {row.patient for row in result.patient_rows if row.measure == DETECTABILITY} == {1, 2}


def test_summary_reports_lost_detectability_beside_psnr_gain():
    def erase(hu, noise):
        return np.full_like(hu, 60)

    options = {"noise": White(20), "prior": GAUSSIAN_PRIOR, "lesions": 40, "seed": 0}
    result = diffpost.evaluate(np.full((200, 200), 60.0), methods={"erase": erase}, **options)
    assert result.summary[1].startswith("erase: PSNR changes by +7")
    assert result.summary[1].endswith("d′ is 0% of the input's: lower for 9 of 9 lesions.")


def test_patient_rows_and_paired_interval_match_student_t(tmp_path):
    references = [phantom(2, 32, 32, seed=seed) + 20 * seed for seed in range(4)]
    offsets = {"a": np.array([1.0, 2, 4, 8]), "b": np.array([2.0, 3.5, 5, 9.5])}
    results = {name: [hu + d for hu, d in zip(references, own, strict=True)] for name, own in offsets.items()}
    evaluation, key = diffpost.evaluate(references, results=results), ("RMSE (HU)", "body, unclipped")
    evaluation.save(tmp_path / "out")
    rows = [row for row in read_rows(tmp_path / "out/patients.csv") if (row["measure"], row["group"]) == key]
    assert {row["patient"]: float(row["value"]) for row in rows if row["method"] == "a"} == pytest.approx(
        {"1": 1, "2": 2, "3": 4, "4": 8}
    )
    assert evaluation.get_row("b", *key).upper == pytest.approx(
        stats.ttest_1samp(offsets["b"], 0).confidence_interval().high
    )
    for first, second in ("ba", "ab"):
        expected = stats.ttest_rel(offsets[first], offsets[second]).confidence_interval()
        assert evaluation.get_difference(first, second, *key)[-2:] == pytest.approx(tuple(expected))
    assert list(read_rows(tmp_path / "out/table.csv")[0]) == ["method", "measure", "group", "value", "lower", "upper"]


def test_copies_of_one_scan_are_one_patient_without_interval():
    hu = phantom(1, 48, 48)
    evaluation = diffpost.evaluate([hu, hu.copy()], noise=White(30), prior=GAUSSIAN_PRIOR, lesions=0, seed=0)
    assert evaluation.patient_sources == {1: ["array 1", "array 2"]}
    assert evaluation.get_row("input", PSNR).lower is None


def test_stored_output_scores_as_the_run_that_made_it(liver, tmp_path):
    np.save(truth := tmp_path / "truth.npy", liver)
    noise = ("--noise", "white", "--sigma", 40)
    run("simulate", truth, "-o", tmp_path / "low", *noise, "--seed", 0)
    run("denoise", tmp_path / "low/noisy.npy", "-o", tmp_path / "ours", *noise, "--interval", 0.9)
    np.save(tmp_path / "a=b é.npy", liver + 2)
    results = ("--result", f"@<i>mine={tmp_path / 'ours'}", "--result", tmp_path / "a=b é.npy")
    run("evaluate", truth, "-o", tmp_path / "out", "--noisy", tmp_path / "low", *noise, *results, "--lesions", 2)
    values, rows = read_values(tmp_path / "out"), read_rows(tmp_path / "out/table.csv")
    for key in [(PSNR, "window -160..240 HU"), ("coverage at 90% (%)", "body"), ("interval length (HU)", "90%, body")]:
        assert values["@<i>mine", *key] == pytest.approx(values["diffpost", *key])
    assert values["result 2", "bias (HU)", "fat"] == pytest.approx(2)
    assert [float(row["value"]) for row in rows] == list(values.values())
    assert "'@<i>mine" in {row["method"] for row in rows}
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<i>" not in report
    for text in ("@&lt;i&gt;mine", "lesion contrast kept", "image/png"):
        assert text in report


def test_results_alone_need_no_noise_and_outputs_omit_identifiers(tmp_path):
    hu = phantom(3, 64, 64, sigma=10)
    write_series(tmp_path / "ID77441", hu, PatientID="ID77441", PatientName="Quux^Zed")
    write_series(tmp_path / "other", hu + 4, PatientID="anonymous")
    run("evaluate", tmp_path / "ID77441", "-o", tmp_path / "out", "--result", f"theirs={tmp_path / 'other'}")
    values = read_values(tmp_path / "out")
    assert values["theirs", "RMSE (HU)", "body, unclipped"] == pytest.approx(4)
    assert {key[0] for key in values} <= {"theirs", "reference"}
    text = "".join(file.read_text(encoding="utf-8") for file in (tmp_path / "out").iterdir())
    assert "ID77441" not in text
    assert "Quux" not in text


def test_excluded_series_is_reported_in_warning_summary_and_record(tmp_path):
    write_series(tmp_path / "in/0", phantom(1, 48, 48), PatientID="0")
    write_series(tmp_path / "in/1", phantom(1, 48, 48, seed=1), PatientID="1", RescaleType="US")
    with pytest.warns(SkippedScanWarning):
        evaluation = diffpost.evaluate(tmp_path / "in", noise=White(30), prior=GAUSSIAN_PRIOR, lesions=0)
    (note,) = (note for note in evaluation.record["notes"] if "Skipped" in note)
    assert note in repr(evaluation)


def test_two_processes_match_one_on_a_volume(liver, tmp_path):
    np.savez(tmp_path / "truth.npz", hu=liver[:, 20:130, :110].repeat(3, 0), step=5.0)
    arguments = (
        "evaluate",
        tmp_path / "truth.npz",
        "--low-dose",
        0.25,
        "--dose-factor",
        4,
        "--lesions",
        5,
        "--seed",
        0,
    )
    run(*arguments, "-o", tmp_path / "one")
    launch(2, "-m", "diffpost", *arguments, "-o", tmp_path / "two")
    assert ("diffpost", CONTRAST_KEPT, "3 mm, 10 HU") in read_values(tmp_path / "one")
    assert read_values(tmp_path / "two") == pytest.approx(read_values(tmp_path / "one"), rel=1e-3, abs=1e-2)


def test_seeds_differ_between_runs_scopes_and_scans():
    seeds = [derive_seed(seed, scope, index) for seed in range(20) for scope in SeedScope for index in range(20)]
    assert len({*seeds, *range(40)}) == len(seeds) + 40


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, SettingError, "--noisy"),
        ({"noise": "white"}, SettingError, "--sigma"),
        ({"low_dos": 0.25}, SettingError, "unknown option low_dos"),
        ({"low_dose": 4}, SettingError, "low dose must be a fraction"),
        ({"noise": White(30), "lesions": 10**30}, SettingError, "lesions must be"),
        ({"noise": White(30), "lesions": 2.5}, SettingError, "lesions must be"),
        ({"noise": White(30), "samples": 8}, SettingError, "samples has no effect"),
        ({"results": {"a": phantom(1, 64, 64)}, "dose_factor": 4}, SettingError, "dose_factor has no effect"),
        ({"results": {"a": phantom(1, 64, 64)}, "prior": GAUSSIAN_PRIOR}, SettingError, "prior has no effect"),
        ({"noise": White(30), "methods": {"input": None}}, SettingError, "name of its own"),
        ({"noise": White(30), "methods": {"a": phantom(1, 64, 64)}}, SettingError, "must be a function"),
        ({"noise": White(30), "methods": {"cut": lambda hu, noise: hu[1:]}}, InputError, "'cut' must return"),
        ({"results": {"small": phantom(1, 32, 32)}}, InputError, r"'small'.*has the shape \(1, 32, 32\)"),
    ],
)
def test_invalid_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        diffpost.evaluate(phantom(1, 64, 64), **options)


def test_spacing_for_files_is_refused(tmp_path):
    with pytest.raises(SettingError, match="spacing is for arrays"):
        diffpost.evaluate(tmp_path, noise=White(30), spacing=0.5)
