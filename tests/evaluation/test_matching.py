"""A pair is compared voxel by voxel at the same positions, or refused."""

import itertools

import nibabel
import numpy as np
import pytest
from dicom_cases import ct_slice, phantom, save, write_series

import diffpost
from diffpost import InputError


def compute_result_rmse(reference, result):
    return diffpost.evaluate(reference, results={"other": result}).value("other", "RMSE (HU)", "body, unclipped")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_nifti_result_in_any_orientation_is_aligned_to_dicom_reference(is_transposed, tmp_path):
    hu = phantom(3, 40, 48, sigma=20)
    reference = diffpost.read(write_series(tmp_path / "reference", hu, spacing=(0.7, 0.9)))
    image = nibabel.Nifti1Image(
        (reference.hu + 3).T, np.diag([-1, -1, 1, 1]) @ reference.geometry.affine[:, [2, 1, 0, 3]]
    )
    for flips in itertools.product((1, -1), repeat=3):
        axes = (1, 0, 2) if is_transposed else (0, 1, 2)
        nibabel.save(image.as_reoriented(np.transpose([axes, flips])), path := tmp_path / "result.nii")
        assert compute_result_rmse(reference, path) == pytest.approx(3)


@pytest.mark.parametrize("offset", [(0, 0, 2), (0.7, 0, 0), (0, 0, 0.5)])
def test_result_at_other_positions_is_refused(offset, tmp_path):
    hu = phantom(3, 32, 32)
    write_series(tmp_path / "reference", hu)
    for index, image in enumerate(hu):
        tags = {"SeriesInstanceUID": "1.2.3", "PixelSpacing": [0.7, 0.7], "InstanceNumber": index + 1}
        save(ct_slice(image, np.add(offset, (0, 0, 2 * index)), **tags), tmp_path / f"result/{index}.dcm")
    with pytest.raises(InputError, match=f"positions that differ by up to {max(offset):.1f} mm"):
        compute_result_rmse(tmp_path / "reference", tmp_path / "result")


@pytest.mark.parametrize(("axis", "name"), [(0, "slice"), (1, "row"), (2, "column")])
@pytest.mark.parametrize("step", [1, -1])
def test_array_shifted_by_one_voxel_is_refused(axis, name, step):
    hu = phantom(5, 96, 96, sigma=20)
    noisy = hu + np.random.default_rng(1).normal(0, 35, hu.shape)
    assert compute_result_rmse(hu, noisy) == pytest.approx(35, rel=0.03)
    with pytest.raises(InputError, match=f"shifted by one {name}" if axis == 0 else "shifted by one|differs from it"):
        compute_result_rmse(hu, np.roll(noisy, step, axis))


@pytest.mark.parametrize(
    ("make_noisy", "message"),
    [
        (lambda scans: scans[:1], "2 reference scans and 1"),
        (lambda scans: [scans[0], scans[0]], r"has the shape \(1, 64, 64\), not \(1, 64, 80\)"),
        (lambda scans: [scans[0], scans[1] + 60], "differs from it by 60 HU"),
    ],
)
def test_unmatched_noisy_scans_are_refused(make_noisy, message):
    scans = [phantom(1, 64, 64), phantom(1, 64, 80)]
    with pytest.raises(InputError, match=message):
        diffpost.calibrate(scans, make_noisy(scans), risk=0.5)
