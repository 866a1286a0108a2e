"""DICOM as hospitals save it: real files against an independent reader, and made-up series against their source."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import data_store
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_cases import ENCODINGS, ct_slice, enhanced, outside_circle, phantom, save, write_series
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from scipy.spatial.transform import Rotation

from diffpost.errors import InputError, SettingError
from diffpost.io import listing
from diffpost.io.files import read, read_scans

SHIPPED = [Path(pydicom.__file__).parent / "data" / "test_files", Path(data_store.__file__).parent / "data"]


def assert_matches_itk(scan):
    scan.verify()
    for i, frame in enumerate(scan.frames):
        image = sitk.ReadImage(frame.path, imageIO="GDCMImageIO")
        np.testing.assert_array_equal(scan.slice(i).hu, sitk.GetArrayFromImage(image)[0], frame.path)
        np.testing.assert_allclose(scan.slice(i).spacing, image.GetSpacing()[1::-1], rtol=1e-6)
        np.testing.assert_allclose(frame.position, image.GetOrigin(), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "lengths", "padding"),
    [
        ("siemens_abdomen", [3], [-1024]),
        ("ge_multiphase_same_position", [6], [-1024]),
        ("philips_implicit_vr", [2], [-1000]),
        ("philips_tilt_localizer", [3], [None]),
        ("ge_tilt_uneven_spacing", [4], [-1500]),
        ("toshiba_axial_and_coronal", [1, 1], [-2048, -2048]),
        ("jpeg2000_lossless", [1, 1], [-3024, -2048]),
        ("jpeg2000_un_vr", [1], [-1024]),
    ],
)
def test_real_series_match_itk(data, name, lengths, padding):
    scans = read_scans(data / "dicom" / name)
    assert [len(scan) for scan in scans] == lengths
    for scan, value in zip(scans, padding, strict=True):
        assert_matches_itk(scan)
        hu, mask, _ = scan.slice(0)
        assert set(hu[mask]) == {value} - {None}
        assert not (hu[~mask] < -1400).any()


def test_real_perfusion_map_is_refused(data):
    with pytest.raises(InputError, match=r"eCT_Supplemental\.dcm: has rescale type US, not HU"):
        read(data / "dicom" / "enhanced_multiframe")


@pytest.mark.filterwarnings("ignore")
def test_pydicom_sample_files_match_itk_or_are_rejected():
    accepted, refused_ct = set(), {}
    for path in (path for root in SHIPPED for path in root.rglob("*") if path.is_file()):
        try:
            scan = read(path)
        except InputError as error:
            assert str(error).startswith(str(path))
            assert "\n" not in str(error)
            if b"1.2.840.10008.5.1.4.1.1.2" in path.read_bytes()[:300]:
                refused_ct[path.name] = str(error)
        else:
            accepted.add(path.name)
            assert_matches_itk(scan)
    assert accepted == {
        *("CT_small.dcm", "J2K_pixelrep_mismatch.dcm", "bad_sequence.dcm", "explicit_VR-UN.dcm"),
        *("693_J2KI.dcm", "693_J2KR.dcm", "693_UNCI.dcm", "693_UNCR.dcm"),
        *("17106", "17136", "17166", "17196", "2062", "2392", "2693", "3023", "3353"),
    }
    causes = {"6293": "localizer", "6924": "localizer", "eCT_Supplemental.dcm": "not HU"}
    causes["no_meta.dcm"] = "not a DICOM file"  # It starts with a stray byte
    for name, message in refused_ct.items():
        assert causes.get(name, "no pixel data") in message


def test_padding_is_detected_after_lossy_compression():
    exact, lossy = (read(SHIPPED[1] / name).slice(0).padding for name in ("693_UNCR.dcm", "693_UNCI.dcm"))
    assert exact.mean() > 0.2
    assert (exact != lossy).mean() < 0.005


@pytest.mark.parametrize("seed", range(72))
def test_random_encoding_order_rescale_orientation_and_padding(tmp_path, seed):
    rng = np.random.default_rng(seed)
    encoding, multiframe = ENCODINGS[seed % len(ENCODINGS)], seed // len(ENCODINGS) % 3 == 2
    n, height, width = int(rng.integers(2, 5)), *rng.integers(36, 50, 2).tolist()
    hu = 2 * (phantom(n, height, width, seed=seed) // 2)
    fill = [None, -1024, -1500, -2000, -2048, -3024][rng.integers(6)]
    padding = outside_circle(height, width) & (fill is not None)
    hu[:, padding] = fill or 0
    axes = Rotation.random(random_state=seed).as_matrix()
    positions = rng.uniform(-200, 200, 3) + np.cumsum(rng.uniform(0.3, 6, (n, 1)), 0) * (axes[2] + 0.3 * axes[1])
    spacing = rng.uniform(0.3, 1, 2).round(4).tolist()
    signed, bits, declared = bool(rng.integers(2)), int(rng.choice([12, 16])), fill and rng.integers(2)
    slices = []
    for i in rng.permutation(n):
        if not slices or not (declared and multiframe):
            slope = float(rng.choice([1, 2] if bits == 12 else [0.5, 1, 2]))
            intercept = -1024 - 2 * int(rng.integers(50)) if signed else -3024 - 2 * int(rng.integers(50))
        word = int((fill - intercept) / slope) if declared else None
        options = {"slope": slope, "intercept": intercept, "signed": signed, "bits": bits, "PixelSpacing": spacing}
        options |= {"InstanceNumber": int(rng.integers(99)), "PixelPaddingValue": word and word % 65536}
        slices.append(ct_slice(hu[i], positions[i], orientation=axes[:2].ravel(), **options))
    for i, ds in enumerate([enhanced(slices)] if multiframe else slices):
        save(ds, tmp_path / str(rng.integers(2)) / f"IM{i}", encoding)
    scan = read(tmp_path)
    scan.verify()
    np.testing.assert_array_equal(scan.hu, hu)
    assert scan.hu.dtype == np.float32
    assert scan.spacing == tuple(spacing)
    np.testing.assert_allclose([frame.position for frame in scan.frames], positions, atol=1e-6)
    np.testing.assert_allclose(scan.frames[0].orientation, axes[:2].ravel(), atol=1e-6)
    assert all((scan.slice(i).padding == padding).all() for i in range(n))


@pytest.mark.parametrize("signed", [False, True])
def test_unused_bits_are_ignored(tmp_path, signed):
    ds = ct_slice(phantom()[0], intercept=0 if signed else -1024, signed=signed, bits=12)
    ds.PixelData = (np.frombuffer(ds.PixelData, "<u2") & 0x0FFF | 0x5000).tobytes()
    np.testing.assert_array_equal(read(save(ds, tmp_path / "a")).hu[0], phantom()[0])


def test_declared_padding_equal_to_water_is_detected_by_position(tmp_path):
    outside = outside_circle(64, 64)
    hu = np.where(outside, 0, phantom(1, 64, 64, sigma=30))
    assert (hu[0, ~outside] == 0).any()
    np.testing.assert_array_equal(read(write_series(tmp_path, hu, PixelPaddingValue=0)).slice(0).padding, outside)


def test_unrelated_files_are_skipped_and_counted(tmp_path):
    directory = write_series(tmp_path / "Série à part" / "a", phantom(), SeriesInstanceUID="2.25.7")
    shutil.copy(directory / "0001.dcm", tmp_path / "copy")
    shutil.copy(SHIPPED[0] / "dicomdirtests" / "DICOMDIR", tmp_path)
    (tmp_path / "notes.txt").write_text("Roe^Jane " * 99)
    (tmp_path / "viewer.bin").write_bytes(b"\2\0\0\0" * 99)
    (tmp_path / "._0001.dcm").write_bytes(b"\0\5\x16\7")
    (directory / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    np.save(tmp_path / "mask.npy", phantom() > 0)
    scout = ct_slice(phantom()[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesInstanceUID="2.25.7")
    save(scout, tmp_path / "Roe Jane scout")
    save(ct_slice(phantom()[0], SOPClassUID=uid.SecondaryCaptureImageStorage), tmp_path / "dose")
    scan = read(tmp_path)
    np.testing.assert_array_equal(scan.hu, phantom())
    notes = " ".join(scan.notes)
    assert all(part in notes for part in ("copies of a slice: 1", "NumPy file: 3", "localizer", "Capture", "bool"))
    assert not any(secret in f"{notes} {scan.facts} {scan.patient} {scan}" for secret in ("Roe", "4711", "19610203"))


def test_several_series_are_listed_and_never_mixed(tmp_path):
    write_series(tmp_path / "b", phantom(2), SeriesInstanceUID="2.25.7", SeriesDescription="liver\nlate")
    write_series(tmp_path / "a", phantom(3), SeriesInstanceUID="2.25.7", orientation=(1, 0, 0, 0, 0, -1))
    write_series(tmp_path / "c", phantom(1), SeriesInstanceUID="2.25.7", PatientID="other")
    expected = r"3 series: 1\) liver late axial, 2 x 32 x 32; 2\) coronal.*--series 2.*series=2.*--series all"
    with pytest.raises(InputError, match=expected):
        read(tmp_path)
    scans = [read(tmp_path, series=k) for k in (1, 2, 3)]
    assert [len(scan) for scan in scans] == [len(scan) for scan in read_scans(tmp_path)] == [2, 3, 1]
    assert scans[0].patient == scans[1].patient != scans[2].patient
    for invalid in (0, 4, -1, "all", 1.0):
        with pytest.raises(SettingError, match="no series"):
            read(tmp_path, series=invalid)


@pytest.mark.parametrize("numbered", [True, False])
def test_phases_are_concatenated(tmp_path, numbered):
    hu = phantom(8)
    for name, i in enumerate(np.random.default_rng(0).permutation(8).tolist()):
        phase, z = divmod(i, 3)
        tags = {"AcquisitionNumber": phase} if numbered else {"InstanceNumber": 3 * z + phase}
        save(ct_slice(hu[i], (0, 0, z), **tags), tmp_path / str(name))
    np.testing.assert_array_equal(read(tmp_path).hu, hu)


def test_slices_that_share_a_uid_are_all_kept(tmp_path):
    assert len(read(write_series(tmp_path, phantom(), gap=0, SOPInstanceUID="2.25.9", InstanceNumber=1))) == 3


def test_missing_optional_attributes_are_tolerated(tmp_path):
    missing = "SeriesNumber SliceThickness FrameOfReferenceUID PatientName PatientID SeriesInstanceUID InstanceNumber"
    scan = read(write_series(tmp_path / "a", phantom(), **dict.fromkeys(missing.split())))
    np.testing.assert_array_equal(scan.hu, phantom())
    other = read(write_series(tmp_path / "b", phantom(), PatientID="", ImagePositionPatient=None))
    np.testing.assert_array_equal(other.hu, phantom())
    assert scan.patient == other.patient
    assert "no position" in other.notes[0]


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"SOPClassUID": uid.MRImageStorage}, "MR Image Storage, not a CT"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForPresentation}, "X-Ray"),
        ({"RescaleType": "MGML"}, "MGML, not HU"),
        ({"RescaleIntercept": None}, "no rescale"),
        ({"RescaleSlope": 0}, "slope of 0"),
        ({"PixelSpacing": None}, "no pixel spacing"),
        ({"PixelSpacing": [0, 0]}, "pixel spacing must"),
        ({"Rows": 60000, "Columns": 60000}, "exceed the limit"),
        ({"NumberOfFrames": 2_000_000}, "exceed the limit"),
        ({"Columns": 31}, "bytes of pixels"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, tags, cause):
    save(ct_slice(phantom()[0], **tags), tmp_path / "odd")
    with pytest.raises(InputError, match=f"odd: .*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize("tags", [{"RescaleSlope": None}, {"PixelSpacing": None}, {"RescaleType": "US"}])
def test_non_hu_slice_rejects_its_series(tmp_path, tags):
    write_series(tmp_path, phantom(), SeriesInstanceUID="2.25.7")
    save(ct_slice(phantom()[0], SeriesInstanceUID="2.25.7", **tags), tmp_path / "odd")
    with pytest.raises(InputError, match=r"odd: .*rest of its series"):
        read(tmp_path)


def test_missing_empty_and_oversized_inputs_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="missing: no such file"):
        read(tmp_path / "missing")
    (tmp_path / "text").write_text("hello " * 99)
    for path in (tmp_path, tmp_path / "text"):
        with pytest.raises(InputError, match="DICOM, NIfTI, NRRD"):
            read(path)
    monkeypatch.setattr(listing, "MAX_FILE_COUNT", 3)
    with pytest.raises(InputError, match="limit of 3 files"):
        read(write_series(tmp_path, phantom()))


@pytest.mark.parametrize("encoding", ["jpeg-lossless", "jpeg-ls", "jpeg-2000", "rle"])
@pytest.mark.parametrize("end", [b"", b"\xff\xd9"])
def test_truncated_compressed_frame_is_rejected(tmp_path, capfd, encoding, end):
    path = save(ct_slice(phantom()[0]), tmp_path / "cut", encoding)
    ds = pydicom.dcmread(path)
    frame = get_frame(ds.PixelData, 0)
    ds.PixelData = encapsulate([frame[: len(frame) * 3 // 4] + end])
    ds.save_as(path)
    with pytest.raises(InputError, match=r"cut: .*(truncated|damaged)"):
        read(path).verify()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("table", [True, False])
def test_frames_in_several_fragments(tmp_path, table):
    path = save(enhanced([ct_slice(hu, (0, 0, z)) for z, hu in enumerate(phantom())]), tmp_path / "a", "jpeg-ls")
    ds = pydicom.dcmread(path)
    ds.PixelData = encapsulate([get_frame(ds.PixelData, i) for i in range(3)], 3, has_bot=table)
    ds.save_as(path)
    np.testing.assert_array_equal(read(path).hu, phantom())


@pytest.mark.parametrize("encoding", ["explicit", "deflated", "jpeg-lossless", "jpeg-2000"])
def test_concurrent_reads_return_the_requested_slices(tmp_path, encoding):
    scan = read(write_series(tmp_path, phantom(), encoding=encoding))
    with ThreadPoolExecutor(4) as pool:
        slices = list(pool.map(lambda i: scan.slice(i % 3).hu, range(30)))
    np.testing.assert_array_equal(slices, np.tile(phantom(), (10, 1, 1)))


def test_file_deleted_after_open_is_named_in_the_error(tmp_path):
    scan = read(write_series(tmp_path, phantom()))
    (tmp_path / "0001.dcm").unlink()
    with pytest.raises(InputError, match=r"0001\.dcm: cannot be read"):
        scan.slice(1)


def test_lazy_imports_work_beside_a_directory_named_dl(tmp_path):
    write_series(tmp_path / "dl", phantom(1), encoding="jpeg-lossless")
    np.save(tmp_path / "a.npy", phantom())
    script = """
import sys
from diffpost.io.files import read
read("a.npy").hu
assert not {"pydicom", "nibabel", "torch"} & set(sys.modules)
read("dl").hu
assert not {"nibabel", "torch"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
