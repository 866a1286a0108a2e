"""Positions, affines and runs of DICOM, NIfTI and NumPy scans."""

import itertools
import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_cases import ct_slice, phantom, save, write_series

from diffpost.errors import InputError
from diffpost.io.files import make_writer, read
from diffpost.io.output_directory import stage_output_directory, write_record
from diffpost.volume.arrays import from_array
from diffpost.volume.geometry import Run

HU = phantom(6, 40, 48)


def get_run_lengths(scan):
    assert [index for run in scan.runs for index in run.indices] == list(range(len(scan)))
    return [(len(run.indices), run.step and round(run.step, 3)) for run in scan.runs]


def read_slices(directory, depths, **attributes):
    """Write and read one slice at each of `depths`. Each attribute has one value for each slice."""
    for index, (image, z) in enumerate(zip(phantom(len(depths)), depths, strict=True)):
        tags = {"InstanceNumber": index} | {keyword: values[index] for keyword, values in attributes.items()}
        save(ct_slice(image, (0, 0, z), **tags), directory / f"{index}.dcm")
    return read(directory)


@pytest.mark.parametrize(
    ("depths", "attributes", "expected"),
    [
        ([0], {}, [(1, None)]),
        ([0, 2], {}, [(2, 2)]),
        ([0, 0.6, 1.3, 1.9, 2.5], {}, [(5, 0.625)]),
        ([0, 2, 4, 8, 10, 12], {}, [(3, 2), (3, 2)]),
        ([0, 5, 10, 11, 12], {}, [(2, 5), (3, 1)]),
        ([0, 7, 30, 41], {}, [(1, None)] * 4),
        ([0, 2, 4, 6], {"SliceThickness": [2, 2, 4, 4]}, [(2, 2), (2, 2)]),
        ([0, 2, 4, 6], {"AcquisitionNumber": [1, 1, 2, 2]}, [(4, 2)]),
        ([0, 2, 4, 6], {"TemporalPositionIdentifier": [1, 1, 2, 2]}, [(2, 2), (2, 2)]),
        ([0, 2, 4, 0, 2, 4], {"AcquisitionNumber": [1, 1, 1, 2, 2, 2]}, [(3, 2), (3, 2)]),
        ([0, 2, 4, 1, 3, 5], {"AcquisitionNumber": [1, 1, 1, 2, 2, 2]}, [(3, 2), (3, 2)]),
        ([0, 2, 4, 0.01, 2.01, 4.01], {}, [(3, 2), (3, 2)]),
        ([0, 2, 0, 2, 4, 6], {}, [(2, 2)] * 3),
        ([0, 2, 0, 2], {"InstanceNumber": [1] * 4}, [(1, None)] * 4),
        ([0, 2], {"ImagePositionPatient": [None] * 2}, [(1, None)] * 2),
    ],
)
def test_dicom_runs(tmp_path, depths, attributes, expected):
    assert get_run_lengths(read_slices(tmp_path, depths, **attributes)) == expected


def test_dicom_affine_is_none_for_an_irregular_grid(tmp_path):
    geometry = read_slices(tmp_path, [0, 2, 6]).geometry
    assert geometry.affine is None
    assert geometry.positions[:, 2].tolist() == [0, 2, 6]


def test_tilted_dicom_is_one_run_with_a_sheared_affine(tmp_path):
    scan = read(write_series(tmp_path, HU, spacing=(0.5, 0.8), orientation=(1, 0, 0, 0, 0.8, -0.6)))
    assert get_run_lengths(scan) == [(6, 1.6)]
    assert scan.geometry.thickness == 2
    assert scan.geometry.frame_of_reference == "2.25.1003"
    np.testing.assert_allclose(scan.geometry.affine @ [3, 10, 20, 1], [16, 4, 6 - 3, 1])


def test_real_dicom_runs(data):
    assert [length for length, _ in get_run_lengths(read(data / "dicom/ge_multiphase_same_position"))] == [2, 2, 2]
    assert [length for length, _ in get_run_lengths(read(data / "dicom/philips_tilt_localizer"))] == [3]


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_nifti_keeps_voxel_order_and_matches_itk_coordinates(tmp_path, axes):
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0.2, -0.3), [5, 6, 7])
    for flips in itertools.product([1, -1], repeat=3):
        image = nib.Nifti1Image(HU.T, rotation @ np.diag([-0.5, -0.8, 2, 1])).as_reoriented(np.transpose([axes, flips]))
        image.to_filename(path := tmp_path / "scan.nii")
        scan, reference = read(path), sitk.ReadImage(path)
        np.testing.assert_array_equal(scan.hu, np.moveaxis(image.get_fdata().T, 2 - axes[2], 0))
        assert get_run_lengths(scan) == [(6, 2)]
        assert scan.step == pytest.approx(2 * flips[2])
        geometry = scan.geometry
        point = geometry.positions[4] + 7 * scan.spacing[0] * geometry.row_direction
        point += 9 * scan.spacing[1] * geometry.column_direction
        np.testing.assert_allclose(geometry.affine @ [4, 7, 9, 1], [*point, 1])
        assert reference[reference.TransformPhysicalPointToIndex(point.tolist())] == scan.hu[4, 7, 9]


def test_array_with_three_spacings_is_one_run():
    assert from_array(HU, (2.5, 0.5, 0.8)).runs == (Run(range(6), 2.5),)
    assert from_array(HU, (2.5, 0.5, 0.8)).spacing == (0.5, 0.8)
    assert get_run_lengths(from_array(HU, (0.5, 0.8))) == [(1, None)] * 6


def test_npz_step_survives_in_an_npy_output(tmp_path):
    np.savez(tmp_path / "scan.npz", image=HU, spacing=[0.5, 0.8, 3], step=2.5)
    scan = read(tmp_path / "scan.npz")
    assert scan.geometry.thickness == 3
    with stage_output_directory(tmp_path / "out") as directory:
        writer = make_writer(scan, directory, "noisy", "copy")
        for index, image in enumerate(HU):
            writer.write(index, image)
        writer.close()
        write_record(directory, {"scan": json.loads(json.dumps(scan.describe()))})
    copy = read(tmp_path / "out" / "noisy.npy")
    assert copy.runs == scan.runs == (Run(range(6), 2.5),)
    assert copy.spacing == (0.5, 0.8)


@pytest.mark.parametrize("step", [np.nan, 1e4, [1, 2], "1"])
def test_invalid_npz_step_is_rejected(tmp_path, step):
    np.savez(tmp_path / "scan.npz", hu=HU, step=step)
    with pytest.raises(InputError, match="step must"):
        read(tmp_path / "scan.npz")


def test_burned_in_annotation_sets_the_flag(tmp_path):
    assert read_slices(tmp_path, [0, 2], BurnedInAnnotation=["NO", "YES"]).has_burned_in_text
    assert not read_slices(tmp_path, [0, 2], BurnedInAnnotation=["NO", None]).has_burned_in_text
