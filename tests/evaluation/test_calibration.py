import json
from pathlib import Path

import numpy as np
import pytest
from commands import launch, run, write_patients
from dicom_cases import phantom, write_series

import diffpost
from diffpost import CTNoise, White
from diffpost.diffusion.exact import Mixture
from diffpost.errors import CalibrationError, InputError, OutputError, SettingError

OVERCONFIDENT = Mixture((1.0,), (0.5,), (0.05,))  # 40 ± 20 HU
CALIBRATE_FLAGS = ("--risk", 0.3, "--noise", "white", "--sigma", 40, "--seed", 0)


def make_population(count, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(40, rng.uniform(40, 60), (32, 32)) for _ in range(count)]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibrated é")
    write_patients(directory / "scans", 4)
    run("calibrate", directory / "scans", "-o", directory / "cal", *CALIBRATE_FLAGS)
    return directory


@pytest.mark.filterwarnings("ignore::diffpost.CheckWarning")
@pytest.mark.parametrize("method", ["crc", "rcps", "k-rcps"])
def test_calibration_restores_coverage_of_overconfident_prior(method):
    options = {"noise": White(40), "prior": OVERCONFIDENT}
    calibration = diffpost.calibrate(make_population(100, 0), method=method, seed=0, **options)
    truth = np.stack(make_population(200, 1))
    noisy = diffpost.simulate(truth, White(40), seed=1000)
    before, after = (
        np.mean((lower <= truth) & (truth <= upper))
        for lower, upper in (diffpost.denoise(noisy, calibration=c, **options).interval() for c in (None, calibration))
    )
    assert before < 0.6
    assert 0.9 < after < 0.94


def test_denoise_applies_saved_factor(calibrated, tmp_path):
    scan, (factor,) = calibrated / "scans/patient0.npz", diffpost.load_calibration(calibrated / "cal").factors
    options = ("denoise", scan, "--noise", "white", "--sigma", 40)
    run(*options, "-o", tmp_path / "with", "--calibration", calibrated / "cal")
    run(*options, "-o", tmp_path / "plain", "--interval", 0.7)
    wide, plain = (
        np.load(tmp_path / name / "upper.npy") - np.load(tmp_path / name / "mean.npy") for name in ("with", "plain")
    )
    np.testing.assert_allclose(wide, factor * plain, atol=1e-3)
    assert "at most 30%" in (tmp_path / "with/report.html").read_text(encoding="utf-8")
    with pytest.raises(SettingError, match=r"level 0\.7, not 0\.9"):
        run(*options, "-o", tmp_path / "other", "--calibration", calibrated / "cal", "--interval", 0.9)
    assert not (tmp_path / "other").exists()


def test_two_processes_match_one(calibrated, tmp_path):
    launch(2, "-m", "diffpost", "calibrate", calibrated / "scans", "-o", tmp_path / "cal", *CALIBRATE_FLAGS)
    assert diffpost.load_calibration(tmp_path / "cal") == diffpost.load_calibration(calibrated / "cal")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": White(50)}, "sigma of 40 to 40, and this scan's is 50"),
        ({"noise": CTNoise(40)}, "another noise: 'White'"),
        ({"noise": White(40), "dose_factor": 4}, "another dose factor"),
        ({"noise": White(40), "prior": OVERCONFIDENT}, "another prior"),
    ],
)
def test_other_conditions_are_refused(calibrated, options, message):
    with pytest.raises(CalibrationError, match=message):
        diffpost.denoise(phantom(1, 48, 48), calibration=calibrated / "cal", **options)


def test_given_and_estimated_levels_are_different_conditions():
    clean = phantom(1, 96, 96, sigma=5)
    noisy = diffpost.simulate(clean, CTNoise(40), seed=0)
    given, blind = (diffpost.calibrate(clean, noisy, risk=0.6, sigma=sigma) for sigma in (40, None))
    assert diffpost.denoise(noisy, sigma=40, calibration=given).record["noise"]["estimated"] is False
    assert diffpost.denoise(noisy, diffpost.estimate_noise(noisy), calibration=blind).record["noise"]["estimated"]
    for calibration, sigma in [(given, None), (blind, 40)]:
        with pytest.raises(CalibrationError, match=r"another noise.*of a given level"):
            diffpost.denoise(noisy, sigma=sigma, calibration=calibration)


def test_estimated_noise_outside_calibrated_range_is_refused():
    clean = [phantom(1, 96, 96, sigma=1, seed=i) + 10 * i for i in range(3)]
    noisy = [diffpost.simulate(hu, CTNoise(30), seed=i) for i, hu in enumerate(clean)]
    calibration = diffpost.calibrate(clean, noisy[::-1], risk=0.4)
    assert diffpost.denoise(diffpost.simulate(clean[0], CTNoise(32), seed=9), calibration=calibration).marginal.scaling
    smooth_spectrum = np.exp(-np.arange(46) / 4)
    for noise, parameter in [
        (CTNoise(70), "sigma"),
        (White(30), "mean frequency"),
        (CTNoise(30, smooth_spectrum), "mean frequency"),
    ]:
        with pytest.raises(CalibrationError, match=parameter):
            diffpost.denoise(diffpost.simulate(clean[0], noise, seed=9), calibration=calibration)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: '{"lambda": 1.3}', "not that of a diffpost calibration"),
        (lambda text: json.dumps(json.loads(text) | {"diffpost_calibration_format": 2}), "format 2, newer than 1"),
        (lambda text: json.dumps(json.loads(text) | {"factors": [-1]}), "damaged: factors"),
        (lambda text: json.dumps(json.loads(text) | {"factors": [1, 2]}), "one factor more than edges"),
    ],
)
def test_invalid_file_error_names_the_file(calibrated, tmp_path, change, message):
    (file := tmp_path / "mine.json").write_text(change((calibrated / "cal/calibration.json").read_text()))
    with pytest.raises(CalibrationError, match=rf"mine\.json.*{message}"):
        diffpost.load_calibration(file)


def test_file_with_bom_and_crlf_loads_identically(calibrated, tmp_path):
    text = (calibrated / "cal/calibration.json").read_text()
    (tmp_path / "calibration.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert diffpost.load_calibration(tmp_path) == diffpost.load_calibration(calibrated / "cal")


def test_format_1_loads_and_applies():
    calibration = diffpost.load_calibration(Path(__file__).parents[1] / "fixtures/calibration-1.json")
    assert calibration.get_interval_scaling() == (0.9, (8.0, 16.0), (1.25, 1.0, 0.75))
    prior = Mixture((1.0,), (0.5,), (0.1,))
    post = diffpost.denoise(np.full((8, 8), 120.0), White(40), prior=prior, calibration=calibration)
    np.testing.assert_allclose(post.interval()[1], 80 + 0.75 * 1.6449 * 40 / 2**0.5, atol=0.01)


def test_series_with_one_patient_id_count_once(tmp_path):
    for i in range(10):
        write_series(tmp_path / "in" / str(i), phantom(2, 32, 32, seed=i), PatientID=f"P{i % 3}")
    with pytest.raises(CalibrationError, match=r"at least 9 patients for a risk of 0\.1, and there are 3"):
        run("calibrate", tmp_path / "in", "-o", tmp_path / "out", "--low-dose", 0.25)
    assert not (tmp_path / "out").exists()


def test_slices_and_copies_of_one_patient_are_not_counted_as_patients(tmp_path):
    slices = phantom(12, 32, 32)
    for pattern, error in [("L001_slice_{:03d}", CalibrationError), ("{:03d}", InputError)]:
        (directory := tmp_path / error.__name__).mkdir()
        for index, hu in enumerate(slices):
            np.save(directory / pattern.format(index), hu)
        with pytest.raises(error, match="patient"):
            diffpost.calibrate(directory, noise=White(40))
    with pytest.raises(CalibrationError, match="and there are 1;"):
        diffpost.calibrate([slices.copy() for _ in range(12)], noise=White(40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": 0.5}, "--low-dose"),
        ({"risk": 1e-320}, "risk must be from"),
        ({"risk": float("nan")}, "risk must be from"),
        ({"risk": "0.1"}, "risk must be from"),
        ({"method": "rcps", "delta": 1}, "delta must be from"),
        ({"method": "CRC"}, "method must be one of"),
        ({"delta": 0.05}, "delta=0.05 has no effect with method crc"),
        ({"samples": 19}, "samples has no effect"),
        ({"calibration": "other"}, "calibration has no effect"),
        ({"sigm": 40}, "did you mean sigma"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(SettingError, match=message):
        diffpost.calibrate(phantom(1, 32, 32), **options)


def test_output_directory_that_holds_the_input_is_refused(calibrated):
    with pytest.raises(OutputError, match="destroy the input"):
        run("calibrate", calibrated / "scans", "-o", calibrated / "scans", "--low-dose", 0.25, "--overwrite")
