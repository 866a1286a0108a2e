import json
import signal
import subprocess
import sys
import time

import nibabel
import numpy as np
import pytest
from commands import diffpost as command
from commands import run
from dicom_cases import phantom, validator_errors, write_series

import diffpost
from diffpost.io.example import load_example_scan


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_help_does_not_load_torch():
    code = "import sys; sys.modules['torch'] = None; from diffpost.cli import app; app(['--help'])"
    assert "denoise" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_demo_overwrites_only_an_earlier_demo(tmp_path):
    for _ in range(2):
        run("demo", "-o", tmp_path / "demo")
    report = (tmp_path / "demo/report.html").read_text(encoding="utf-8")
    assert all(
        title in report for title in ("Input", "Posterior mean", "Removed", "Standard deviation", "Posterior sample")
    )
    diffpost.denoise(phantom(1, 64, 64)).save(tmp_path / "mine")
    with pytest.raises(diffpost.DiffpostError, match="earlier output"):
        run("demo", "-o", tmp_path / "mine")


def test_real_series_gives_valid_dicom(data, tmp_path):
    source, out = data / "dicom/siemens_abdomen", tmp_path / "out"
    run("denoise", source, "-o", out, "--samples", 2, "--interval", 0.9)
    assert list_names(out) == [
        "lower",
        "mean",
        "posterior-00.bin",
        "report.html",
        "run.json",
        "sample-00",
        "sample-01",
        "std",
        "upper",
    ]
    files = sorted(out.glob("*/*"))
    assert len(files) == 6 * 3
    assert not any(validator_errors("dciodvfy", file) for file in files)
    lower, mean, upper = (diffpost.read(out / name).hu for name in ("lower", "mean", "upper"))
    assert (lower <= mean).all()
    assert (mean <= upper).all()
    assert np.median(upper - lower) > 5


def test_command_and_python_outputs_are_equal(tmp_path):
    np.save(source := tmp_path / "scan é.npy", phantom(1, 65, 80, sigma=30)[0])
    run("denoise", source, "-o", tmp_path / "a", "--samples", 1, "--seed", 3, "--dose-factor", 4)
    diffpost.denoise(diffpost.read(source), samples=1, seed=3, dose_factor=4).save(tmp_path / "b")
    for name in ("mean.npy", "std.npy", "sample-00.npy"):
        assert np.load(tmp_path / "a" / name).shape == (65, 80)
        np.testing.assert_array_equal(np.load(tmp_path / "a" / name), np.load(tmp_path / "b" / name))
    record = json.loads((tmp_path / "a/run.json").read_text())
    assert (record["diffpost"], record["seed"], record["prior"]["sha256"]) == (
        diffpost.__version__,
        3,
        diffpost.load_prior().digest,
    )
    assert abs(record["noise"]["sigma"] - 30) < 3
    assert record["seconds"]["output"] > 0


def test_failed_check_is_printed_and_reported(tmp_path):
    np.savez(tmp_path / "in.npz", hu=phantom(3, 96, 96, sigma=30), step=2.0)
    for sigma, fails in [(30, False), (60, True)]:
        printed = run(
            "denoise", tmp_path / "in.npz", "-o", out := tmp_path / str(sigma), "--noise", "white", "--sigma", sigma
        )
        report = (out / "report.html").read_text(encoding="utf-8")
        assert ("Check failed: level" in printed) == ("Check failed: level" in report) == fails
        assert '"name": "Coronal"' in report


def test_nifti_keeps_its_grid(tmp_path):
    affine = np.array([[0, 0, 0.8, 5], [3, 0, 0, 6], [0, -0.8, 0, 7], [0, 0, 0, 1]])[[0, 2, 1, 3]]
    clean = load_example_scan().hu[:, 200:280, 140:212]
    hu = diffpost.simulate(clean, diffpost.White(50), seed=0)
    nibabel.save(nibabel.Nifti1Image(hu, affine), tmp_path / "in.nii.gz")
    run("denoise", tmp_path / "in.nii.gz", "-o", tmp_path / "out")
    mean = nibabel.load(tmp_path / "out/mean.nii.gz")
    np.testing.assert_allclose(mean.affine, affine, atol=1e-6)
    assert (mean.get_fdata() - clean).std() < 0.6 * (hu - clean).std()


def test_reports_omit_identifiers_and_escape_header_text(tmp_path):
    tags = {
        "PatientName": "Quux^Zed",
        "PatientID": "ID77441",
        "PatientBirthDate": "19470203",
        "Manufacturer": "<b>Acme</b>",
    }
    for name in ("a", "b"):
        write_series(tmp_path / "ID77441" / name, phantom(2, 64, 64, sigma=30), **tags)
    with pytest.raises(diffpost.DiffpostError, match="--series all"):
        run("denoise", tmp_path / "ID77441", "-o", tmp_path / "out")
    run("denoise", tmp_path / "ID77441", "-o", tmp_path / "out", "--series", "all")
    assert list_names(tmp_path / "out") == ["index.html", "run.json", "series-01", "series-02", "series.csv"]
    report, record = (
        (tmp_path / "out/series-02" / name).read_text(encoding="utf-8") for name in ("report.html", "run.json")
    )
    assert not any(secret in report + record for secret in ("Quux^Zed", "ID77441", "19470203"))
    assert "&lt;b&gt;Acme" in report
    assert "<b>" not in report


@pytest.mark.parametrize(
    "options",
    [
        "white --sigma 60",
        "laplace --sigma 60",
        "student-t --sigma 60 --df 3",
        "poisson --gain 4",
        "poisson-gaussian --gain 3 --sigma 20",
    ],
)
def test_each_noise_is_simulated_and_removed(tmp_path, options):
    np.save(tmp_path / "clean.npy", clean := load_example_scan().hu[0, 230:262, 150:182])  # Liver
    run("simulate", tmp_path / "clean.npy", "-o", tmp_path / "low", "--seed", 0, "--noise", *options.split())
    run(
        "denoise",
        tmp_path / "low/noisy.npy",
        "-o",
        tmp_path / "out",
        "--seed",
        0,
        "--calls",
        30,
        "--noise",
        *options.split(),
    )
    before, after = ((np.load(tmp_path / name) - clean) for name in ("low/noisy.npy", "out/mean.npy"))
    assert 45 < before.std() < 80
    assert np.median(abs(after)) < 0.6 * np.median(abs(before))


def test_generate(tmp_path):
    run("generate", "-o", tmp_path / "out", "--samples", 4, "--seed", 0)
    hu = np.load(tmp_path / "out/samples.npy")
    assert hu.shape == (4, 64, 64)
    assert abs(hu[:, :4, :4].mean() + 160) < 20
    assert hu[:, 24:44, 24:40].mean() > -80
    with pytest.raises(diffpost.DiffpostError, match="shipped prior ct was trained for"):
        run("generate", "-o", tmp_path / "none", "--prior", "ct")
    assert list_names(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["missing", "cut.npy"])
def test_invalid_input_gives_one_line_error_and_no_output(tmp_path, name):
    (tmp_path / "cut.npy").write_bytes(b"\x93NUMPY")
    result = command("denoise", tmp_path / name, "-o", tmp_path / "out", check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert name in result.stderr
    assert list_names(tmp_path) == ["cut.npy"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_leaves_no_visible_output(tmp_path, number):
    series = write_series(tmp_path / "in", phantom(40, 128, 128, sigma=30))
    arguments = [sys.executable, "-m", "diffpost", "denoise", series, "-o", tmp_path / "out", "--samples", "20"]
    process = subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    while process.poll() is None and not any(tmp_path.glob(".out*/mean/*")):
        time.sleep(0.02)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    assert [name for name in list_names(tmp_path) if number != signal.SIGKILL or name[0] != "."] == ["in"]


@pytest.mark.parametrize("stated", [{"spacing": [0.5, 0.9]}, {}])
def test_array_spacing_is_preserved_across_commands(tmp_path, stated):
    np.savez(tmp_path / "in.npz", hu=phantom(2, 48, 48, sigma=10), **stated)
    run("simulate", tmp_path / "in.npz", "-o", tmp_path / "low", "--sigma", 30)
    run("denoise", tmp_path / "low", "-o", tmp_path / "out", "--sigma", 30)
    scan = diffpost.read(tmp_path / "out/mean.npy")
    assert scan.spacing == tuple(stated.get("spacing", (0.7, 0.7)))
    assert bool(scan.notes) == (not stated)
