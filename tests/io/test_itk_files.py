"""NRRD and MetaImage files, checked against SimpleITK."""

import itertools
import os

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_cases import phantom
from scipy.spatial.transform import Rotation

from diffpost.errors import InputError
from diffpost.io.files import make_writer, read

HU = phantom(5, 40, 48)


def write_output(scan, directory, name="mean", kind="hu"):
    writer = make_writer(scan, directory, name, "test", kind=kind)
    for index in reversed(range(len(scan))):
        writer.write(index, scan.pixels(index) + 0.25)
    writer.close()
    return writer.path


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_round_trip_in_every_axis_order(tmp_path, suffix, is_compressed):
    for axes in itertools.permutations(range(3)):
        image = sitk.GetImageFromArray(HU.astype(np.int16))
        image.SetSpacing((0.5, 0.8, 2))
        image.SetOrigin((5, -6, 7))
        image.SetDirection((Rotation.from_rotvec([0.1, 0.2, -0.3]).as_matrix() * [1, -1, 1]).ravel())
        image = sitk.PermuteAxes(image, axes)
        sitk.WriteImage(image, path := tmp_path / f"scan{suffix}", is_compressed)
        scan, stored = read(path), sitk.GetArrayFromImage(image)
        np.testing.assert_array_equal(scan.hu, np.moveaxis(stored, 2 - axes.index(2), 0))
        assert scan.runs[0].step == pytest.approx(2)
        point = (scan.geometry.affine @ [4, 7, 9, 1])[:3].tolist()
        assert image[image.TransformPhysicalPointToIndex(point)] == scan.hu[4, 7, 9]
        output = sitk.ReadImage(written := write_output(scan, tmp_path))
        assert written.suffix == (".nrrd" if suffix.startswith(".n") else ".mha")
        np.testing.assert_array_equal(sitk.GetArrayFromImage(output), stored + 0.25)
        for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
            np.testing.assert_allclose(getattr(output, getter)(), getattr(image, getter)(), atol=1e-9)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_two_dimensional_image(tmp_path, suffix):
    image = sitk.GetImageFromArray(HU[0])
    image.SetSpacing((0.5, 0.8))
    sitk.WriteImage(image, path := tmp_path / f"scan{suffix}")
    assert read(path).spacing == (0.8, 0.5)
    output = sitk.ReadImage(write_output(read(path), tmp_path))
    assert output.GetSpacing() == (0.5, 0.8)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(output), HU[0] + 0.25)


def test_big_endian_ras_nrrd(tmp_path):
    header = (
        "NRRD0004\ntype: short\ndimension: 3\nspace: right-anterior-superior\nsizes: 48 40 5\nendian: big\n"
        "space directions: (0.5,0,0) (0,0.8,0) (0,0,2)\nencoding: raw\nspace origin: (1,2,3)\nencoding:=text\n\n"
    )
    (path := tmp_path / "scan.nrrd").write_bytes(header.encode() + HU.astype(">i2").tobytes())
    scan = read(path)
    np.testing.assert_array_equal(scan.hu, HU)
    np.testing.assert_allclose(scan.geometry.affine @ [1, 1, 1, 1], [-1.5, -2.8, 5, 1])


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_damaged_files_are_rejected(tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    for is_compressed, size in itertools.product([False, True], [0, 60, 3000]):
        sitk.WriteImage(sitk.GetImageFromArray(HU), path, is_compressed)
        os.truncate(path, size)
        with pytest.raises(InputError, match=r"scan\..*(truncated|damaged)"):
            read(path)
    sitk.WriteImage(sitk.GetImageFromArray(HU), path, True)
    path.write_bytes(path.read_bytes()[:3000] + bytes(20) + path.read_bytes()[3020:])
    with pytest.raises(InputError, match=r"truncated|damaged"):
        read(path)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_non_anatomy_is_rejected(tmp_path, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(HU), path := tmp_path / f"scan{suffix}")
    with pytest.raises(InputError, match="not anatomy"):
        read(write_output(read(path), tmp_path, "std", "std"))
    sitk.WriteImage(sitk.GetImageFromArray(HU[..., :3], isVector=True), path)
    with pytest.raises(InputError, match="one 3-D volume"):
        read(path)
