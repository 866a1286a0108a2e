"""What is written passes independent validators, comes back the same, and is never clipped or left with a gap."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_cases import ct_slice, enhanced, outside_circle, phantom, save, validator_errors, write_series
from pydicom import uid
from pydicom.data import get_testdata_file

from diffpost.errors import InputError, OutputError
from diffpost.io.files import make_writer, read, read_scans
from diffpost.io.output_directory import stage_output_directory
from diffpost.volume.arrays import from_array

HU = phantom()


def write_output(scan, directory, values, name="mean", run="a run"):
    kind = "std" if name == "std" else "hu"
    output = make_writer(
        scan, directory, name, f"posterior {name}", kind=kind, run=run, derivation="Denoised, σ = 20 HU"
    )
    output.create()
    for i in reversed(range(len(scan))):
        output.write(i, values[i])
    output.close()
    return sorted(output.path.iterdir()) if output.path.is_dir() else output.path


def read_hu(files):
    return np.array([pydicom.pixels.apply_rescale(ds.pixel_array, ds) for ds in map(pydicom.dcmread, files)])


def convert_with_dcm2niix(file, directory):
    """The voxels and the affine that dcm2niix finds in one file."""
    directory.mkdir()
    subprocess.run(
        ["dcm2niix", "-s", "y", "-b", "n", "-f", "x", "-o", directory, file], check=True, capture_output=True
    )
    image = nib.load(directory / "x.nii")
    return image.get_fdata()[:, ::-1, 0].T, image.affine


def assert_valid(scan, directory):
    hu, sources = scan.hu, [frame.path for frame in scan.frames]
    std = np.abs(hu) / 50
    written = {"mean": write_output(scan, directory, hu + 0.3), "std": write_output(scan, directory, std, "std")}
    for source, *outputs in zip(sources, *written.values(), strict=True):
        allowed = validator_errors("dciodvfy", source)
        for output in outputs:
            assert validator_errors("dciodvfy", output) - allowed == set(), source
    sources = sorted(set(sources))
    assert validator_errors("dcentvfy", *sources, *written["mean"], *written["std"]) <= validator_errors(
        "dcentvfy", *sources
    )
    np.testing.assert_allclose(convert_with_dcm2niix(written["std"][0], directory / ".std")[0], std[0], atol=0.0051)
    back = read(directory / "mean")
    np.testing.assert_array_equal(convert_with_dcm2niix(written["mean"][0], directory / ".mean")[0], back.hu[0])
    for i, (before, after) in enumerate(zip(scan.frames, back.frames, strict=True)):
        declared = hu[i] == (before.padding or [np.nan])[0]
        np.testing.assert_array_equal(back.slice(i).hu[~declared], hu[i][~declared])
        assert (after.position, after.orientation, after.spacing) == (
            before.position,
            before.orientation,
            before.spacing,
        )


def test_real_series_pass_the_validators(data, tmp_path):
    scans = read_scans(data / "dicom")
    assert len(scans) == 10
    for k, scan in enumerate(scans):
        assert_valid(scan, tmp_path / str(k))


@pytest.mark.parametrize(
    "name", ["CT_small", "693_UNCR", "693_J2KI", "bad_sequence", "J2K_pixelrep_mismatch", "explicit_VR-UN"]
)
def test_outputs_of_pydicom_sample_files_pass_the_validators(tmp_path, name):
    assert_valid(read(get_testdata_file(f"{name}.dcm")), tmp_path)


@pytest.mark.parametrize("encoding", ["implicit", "big-endian", "bare", "jpeg-ls"])
def test_valid_source_gives_no_validator_error(tmp_path, encoding):
    tilted = (1, 0, 0, 0, 0.8, -0.6)
    scan = read(write_series(tmp_path / "in", HU, encoding=encoding, orientation=tilted, CTDIvol=7.5))
    assert_valid(scan, tmp_path)
    first = tmp_path / "mean" / "00001.dcm"
    assert not validator_errors("dciodvfy", first)
    assert pydicom.dcmread(first).CTDIvol == 7.5


def test_dcm2niix_finds_the_same_volume_in_source_and_output(tmp_path):
    write_output(
        read(write_series(tmp_path / "in", HU, spacing=(0.5, 0.8), intercept=-1024, signed=False)), tmp_path, HU
    )
    for name in ("in", "mean"):
        subprocess.run(["dcm2niix", "-f", name, "-o", tmp_path, tmp_path / name], check=True, capture_output=True)
    before, after = nib.load(tmp_path / "in.nii"), nib.load(tmp_path / "mean.nii")
    np.testing.assert_array_equal(after.get_fdata(), before.get_fdata())
    np.testing.assert_array_equal(after.affine, before.affine)
    np.testing.assert_array_equal(read(tmp_path / "in.nii").hu, HU[:, ::-1])  # dcm2niix reverses the rows


def test_enhanced_frames_become_single_images(tmp_path):
    source = enhanced([ct_slice(HU[z], (0, 0, z), intercept=z) for z in (2, 0, 1)])
    files = write_output(read(save(source, tmp_path / "in")), tmp_path, HU)
    assert not any(validator_errors("dciodvfy", file) for file in files)
    assert [pydicom.dcmread(file).SourceImageSequence[0].ReferencedFrameNumber for file in files] == [2, 3, 1]
    np.testing.assert_array_equal(read(tmp_path / "mean").hu, HU)


def test_missing_required_attributes_are_added(tmp_path):
    missing = (
        "SeriesNumber SliceThickness FrameOfReferenceUID StudyInstanceUID PatientName PatientID BodyPartExamined KVP"
    )
    scan = read(write_series(tmp_path / "in", HU, **dict.fromkeys(missing.split())))
    files = write_output(scan, tmp_path, HU) + write_output(scan, tmp_path, np.abs(HU) / 50, "std")
    assert not validator_errors("dciodvfy", files[0]) | validator_errors("dcentvfy", *files)
    assert len({(ds.StudyInstanceUID, ds.FrameOfReferenceUID) for ds in map(pydicom.dcmread, files)}) == 1


@pytest.mark.filterwarnings("ignore:.*DS")
def test_inherited_new_and_dropped_attributes(tmp_path):
    kept = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Müller^山田", "LossyImageCompression": "01"}
    source = ct_slice(HU[0], IconImageSequence=[pydicom.Dataset()], SliceLocation="0.123456789012345", **kept)
    source.add_new("LargestImagePixelValue", "SS", 700)
    source.private_block(0x0009, "ACME", create=True).add_new(1, "LO", "secret")
    path = save(source, tmp_path / "in")
    path.write_bytes(path.read_bytes().replace(b"0.123456789012345 ", b"0.1234567890123456"))
    (file,) = write_output(read(path), tmp_path, HU)
    ds = pydicom.dcmread(file)
    for keyword in [*kept, "PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "KVP", "ConvolutionKernel"]:
        assert ds[keyword].value == source[keyword].value
    assert not any(element.is_private for element in ds)
    assert "IconImageSequence" not in ds
    assert "LargestImagePixelValue" not in ds
    assert len(str(ds.SliceLocation)) <= 16
    assert ds.SliceLocation == pytest.approx(0.123456789012345)
    assert ds.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    assert ds.pixel_array.dtype == np.int16
    assert ds.ImageType == ["DERIVED", "SECONDARY", "AXIAL"]
    assert ds.Manufacturer == "diffpost"
    assert "RESEARCH" in ds.SeriesDescription
    assert ds.DerivationDescription.isascii()
    assert ds.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID


def test_uids_differ_by_run_output_and_source(tmp_path):
    scans = [read(write_series(tmp_path / name, HU, SeriesInstanceUID=None, SOPInstanceUID="2.25.1")) for name in "ab"]
    cases = [(0, "mean", "x"), (0, "mean", "y"), (0, "sample-00", "x"), (1, "mean", "x"), (0, "mean", None)]
    files = [f for k, (s, *rest) in enumerate(cases) for f in write_output(scans[s], tmp_path / str(k), HU, *rest)]
    datasets = [pydicom.dcmread(file) for file in files]
    assert len({ds.SeriesInstanceUID for ds in datasets}) == 5
    assert len({ds.SOPInstanceUID for ds in datasets}) == 15


@pytest.mark.parametrize(("metal", "error"), [(30000, 0), (64511, 0), (200_001, 2)])
def test_metal_is_never_clipped(tmp_path, metal, error):
    hu = HU.copy()
    hu[1, 5, 5:7] = -1024, metal
    assert np.abs(read_hu(write_output(read(write_series(tmp_path / "in", HU)), tmp_path, hu)) - hu).max() <= error


def test_padding_value_marks_exactly_the_padding(tmp_path):
    outside = outside_circle(32, 32)
    hu = np.where(outside, -1500, HU)
    scan = read(write_series(tmp_path / "in", hu, intercept=-1024, PixelPaddingValue=65536 - 476))
    hu[:, 16, 1:3] = -1500.2, -1499.9
    for ds in map(pydicom.dcmread, write_output(scan, tmp_path, hu)):
        assert ds["PixelPaddingValue"].VR == "SS"
        np.testing.assert_array_equal(ds.pixel_array == ds.PixelPaddingValue, outside)
    assert "PixelPaddingValue" not in pydicom.dcmread(write_output(scan, tmp_path, ~outside + 0 * hu, "std")[0])


@pytest.fixture(params=["dicom", "a.nii.gz", "a.npy"])
def source(request, tmp_path):
    path = tmp_path / request.param
    if request.param == "dicom":
        write_series(path, HU)
    elif request.param == "a.npy":
        np.save(path, HU)
    else:
        nib.Nifti1Image(HU, np.eye(4)[:, [2, 1, 0, 3]]).to_filename(path)
    return path


def test_std_output_is_rejected_as_input(source, tmp_path):
    scan = read(source)
    with stage_output_directory(tmp_path / "out") as directory:
        write_output(scan, directory, scan.hu)
        write_output(scan, directory, np.full(HU.shape, 12.34), "std")
    np.testing.assert_array_equal(read(tmp_path / "out").hu, scan.hu)
    with pytest.raises(InputError, match="not anatomy"):
        read(next((tmp_path / "out").glob("std*")))


def test_large_std_is_not_clipped(tmp_path):
    std = np.abs(HU) + 0.123
    files = write_output(read(write_series(tmp_path / "in", HU)), tmp_path, std, "std")
    np.testing.assert_allclose(read_hu(files), std, atol=0.0101)


def test_missing_slices_and_invalid_values_are_rejected(source, tmp_path):
    output = make_writer(read(source), tmp_path / "out", "mean", "mean")
    for i, values in [(0, HU[0] * np.nan), (0, HU[0, 1:]), (3, HU[0]), (-1, HU[0])]:
        with pytest.raises(OutputError, match=f"slice {i}"):
            output.write(i, values)
    output.write(2, HU[2])
    with pytest.raises(OutputError, match="1 of 3 slices"):
        output.close()


def test_two_processes_write_identical_bytes_to_one(source, tmp_path):
    scan = read(source)
    write_output(scan, tmp_path / "one", scan.hu)
    script = """
import sys
from diffpost.io.files import make_writer, read
scan = read(sys.argv[1])
output = make_writer(scan, sys.argv[2], "mean", "posterior mean", run="a run", derivation="Denoised, σ = 20 HU")
output.write(1, scan.slice(1).hu)
"""
    other = subprocess.Popen([sys.executable, "-c", script, source, tmp_path / "two"])
    output = make_writer(
        scan, tmp_path / "two", "mean", "posterior mean", run="a run", derivation="Denoised, σ = 20 HU"
    )
    for i in (2, 0):
        output.write(i, scan.slice(i).hu)
    assert other.wait() == 0
    output.close()
    one, two = ({f.name: f.read_bytes() for f in (tmp_path / n).rglob("*") if f.is_file()} for n in ("one", "two"))
    assert one == two


@pytest.mark.parametrize("array", [HU, HU[0], HU[:1]])
def test_npy_output_has_the_input_shape(tmp_path, array):
    scan = from_array(array)
    result = np.load(write_output(scan, tmp_path, scan.hu + 0.25))
    np.testing.assert_array_equal(result, array + 0.25, strict=True)
