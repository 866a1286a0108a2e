import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from commands import run
from dicom_cases import outside_circle, phantom, write_series
from label_cases import AFFINE, SPACING, make_sphere, write_nifti
from safetensors.numpy import load_file

import diffpost
from diffpost import InputError, SettingError, load_posterior
from diffpost.diffusion.exact import GAUSSIAN_PRIOR

RELEASE = Path(__file__).parents[1] / "fixtures/release-0.2.0"
HU = np.where(outside_circle(40, 48), -2000, phantom(5, 40, 48, sigma=30)).astype(np.float32)
MASK = make_sphere(HU.shape, (2, 18, 20), 4) > 0


def write_input(directory, kind):
    if kind == "dicom":
        return write_series(directory / "Roe-Jane", HU)
    path = directory / f"Roe-Jane.{kind}"
    if kind == "npz":
        np.savez(path, hu=HU + np.float32(0.25) * (HU > -2000), spacing=SPACING[1:], step=SPACING[0])
    elif kind == "nrrd":
        (image := sitk.GetImageFromArray(HU)).SetSpacing(SPACING[::-1])
        sitk.WriteImage(image, path)
    else:
        nib.save(nib.Nifti1Image(HU.T, AFFINE).as_reoriented(np.array([[1, 1], [2, -1], [0, -1]])), path)
    return path


@pytest.mark.parametrize("kind", ["dicom", "nii.gz", "nrrd", "npz"])
def test_reopened_result_gives_the_same_measurements_without_its_input(kind, tmp_path):
    (tmp_path / "in").mkdir()
    source, out = write_input(tmp_path / "in", kind), tmp_path / "out"
    run("denoise", source, "-o", out, "--sigma", 30, "--samples", 3, "--calls", 2, "--seed", 1, "--dose-factor", 4)
    post = diffpost.denoise(diffpost.read(source), sigma=30, samples=3, calls=2, seed=1, dose_factor=4)
    mask = MASK if kind == "npz" else write_nifti(tmp_path / "mask.nii.gz", MASK)
    expected_region, expected_answer, hu = post.region(mask), post.ask(np.mean), post.scan.hu
    shutil.rmtree(tmp_path / "in")
    loaded, tolerance = load_posterior(out), 0.6 if kind == "dicom" else 0.1
    assert np.array_equal(loaded.scan.hu, hu)
    assert loaded.noise == post.noise
    assert loaded.checks == post.checks
    np.testing.assert_allclose(loaded.samples, post.samples, atol=tolerance)
    np.testing.assert_allclose(loaded.interval(0.9), post.interval(0.9), atol=tolerance + 0.2)
    assert loaded.region(mask).interval() == pytest.approx(expected_region.interval(), abs=0.02)
    assert loaded.ask(np.mean).interval(0.5) == pytest.approx(expected_answer.interval(0.5), abs=0.02)
    assert "Roe-Jane" not in (out / "run.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("noise", [diffpost.CTNoise(30, None, 0, 0), diffpost.StudentT(20, 4)], ids=str)
def test_saved_slice_keeps_its_shape_noise_and_intervals(noise, tmp_path):
    post = diffpost.denoise(HU[0], noise, prior=lambda x, sigma: GAUSSIAN_PRIOR(x, sigma), calls=10, seed=0)
    post.save(tmp_path / "out")
    load_posterior(tmp_path / "out").save(tmp_path / "copy")
    loaded = load_posterior(tmp_path / "copy")
    assert loaded.noise == noise
    np.testing.assert_allclose(loaded.interval(0.8), post.interval(0.8), atol=0.3)


def test_output_of_the_release_needs_its_scan_for_measurements():
    noisy = load_file(RELEASE / "inputs.safetensors")["noisy"]
    bare = load_posterior(RELEASE / "output-single")
    assert np.array_equal(bare.interval()[0], np.load(RELEASE / "output-single/lower.npy"))
    mask = np.ones(bare.mean.shape, bool)
    with pytest.raises(InputError, match=r"scan=diffpost\.read"):
        bare.region(mask)
    with pytest.raises(SettingError, match="tail weights"):
        bare.interval(0.123)
    hu = noisy[0, 20:44, 20:44]
    assert load_posterior(RELEASE / "output-single", hu).region(mask).mean == pytest.approx(hu.mean())
    with pytest.raises(InputError, match="not the input"):
        load_posterior(RELEASE / "output-single", hu - 150)
    with pytest.raises(InputError, match="one of its series directories"):
        load_posterior(RELEASE / "output-series")


def test_damaged_outputs_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"run\.json"):
        load_posterior(tmp_path)
    diffpost.denoise(HU, diffpost.White(30), prior=GAUSSIAN_PRIOR).save(out := tmp_path / "out")
    with pytest.raises(InputError, match="not the input"):
        load_posterior(out, HU[::-1] + 1)
    for name in ("std.npy", "posterior-00.bin"):
        (out / name).write_bytes((out / name).read_bytes()[:-100])
        with pytest.raises(InputError, match=name):
            load_posterior(out)
