"""NIfTI headers that nibabel and ITK repair."""

import nibabel as nib
import numpy as np
import pytest
from dicom_cases import phantom

from diffpost.io.files import make_writer, read

HU = phantom(3, 40, 48).astype("<i2")
AFFINE = np.diag([-0.5, -0.8, 2.0, 1.0])


def write_raw_nifti(path, hu, sform=None, **fields):
    """Write a file with a valid qform, then overwrite `fields` without the corrections of nibabel."""
    header = nib.Nifti1Header(endianness="<")
    header.set_data_shape(hu.T.shape)
    header.set_data_dtype(np.int16)
    header.set_data_offset(352)
    header.set_qform(AFFINE, 1)
    if sform is not None:
        header["sform_code"] = 1
        header["srow_x"], header["srow_y"], header["srow_z"] = sform[:3]
    for name, value in fields.items():
        header[name] = [*value, 1, 1, 1, 1] if name == "pixdim" else value
    path.write_bytes(header.binaryblock + bytes(4) + hu.tobytes())
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"pixdim": (0, 0.5, 0.8, 2)},
        {"pixdim": (0.5, 0.5, 0.8, 2)},
        {"pixdim": (np.nan, 0.5, 0.8, 2)},
        {"pixdim": (1, -0.5, 0.8, -2)},
        {"pixdim": (1, 0, 0, 0), "sform": AFFINE},
        {"sform": np.zeros((4, 4))},
        {"sform": np.full((4, 4), np.nan)},
        {"sform": np.eye(4)},
        {"sform": np.eye(4), "qform_code": 0},
        {"sform": np.diag([9, 9, 9, 1]), "sform_code": 99},
        {"sform": AFFINE, "quatern_b": 2},
        {"qform_code": 0},
        {"vox_offset": 0},
        {"scl_slope": 0, "scl_inter": 5},
        {"sizeof_hdr": 0, "bitpix": 0},
    ],
)
def test_repairable_header_gives_the_true_grid(tmp_path, options):
    scan = read(write_raw_nifti(tmp_path / "scan.nii", HU, **options))
    assert (scan.runs[0].step, *scan.spacing) == pytest.approx((2, 0.8, 0.5))
    np.testing.assert_array_equal(scan.hu, HU)
    writer = make_writer(scan, tmp_path, "mean", "mean")
    for index, image in enumerate(HU):
        writer.write(index, image)
    writer.close()
    np.testing.assert_array_equal(nib.load(writer.path).get_fdata().T, HU)
    assert read(writer.path).spacing == scan.spacing


@pytest.mark.parametrize("sform", [None, np.diag([-0.5, -0.8, 0, 1])])
def test_single_image_needs_no_third_axis(tmp_path, sform):
    scan = read(write_raw_nifti(tmp_path / "scan.nii", HU[0], sform, pixdim=(1, 0.5, 0.8, 0)))
    assert scan.spacing == pytest.approx((0.8, 0.5))


def test_zero_slice_distance_gives_independent_slices(tmp_path):
    scan = read(write_raw_nifti(tmp_path / "scan.nii", HU, pixdim=(1, 0.5, 0.8, 0)))
    assert [run.step for run in scan.runs] == [None] * 3
