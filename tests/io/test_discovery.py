"""Discovery of cases: order, fingerprints, damaged files, label maps and zip archives."""

import os
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_cases import ct_slice, enhanced, phantom, save, write_series
from pydicom import uid

from diffpost.errors import InputError
from diffpost.io.discovery import discover_cases
from diffpost.io.files import SkippedScanWarning, make_writer, read, read_scans

HU = phantom(3)
LABELS = (HU > -500).astype(np.int16) + 12 * (HU > 300)


def write_nifti(path, hu):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(hu.T, np.diag([-0.7, -0.7, 2, 1])).to_filename(path)


@pytest.fixture
def cohort(tmp_path):
    root = tmp_path / "cohort"
    for number, name in enumerate("cab"):
        write_series(root / name, phantom(3, seed=number), PatientID=str(number), SeriesInstanceUID=f"2.25.{number}")
    save(ct_slice(HU[0], SOPClassUID=uid.SegmentationStorage), root / "a" / "mask.dcm")
    for name in "de":
        write_nifti(root / name / "imaging.nii.gz", HU + ord(name) - ord("d"))
    write_nifti(root / "d" / "organs.nii.gz", LABELS.astype(np.int16))
    sitk.WriteImage(sitk.GetImageFromArray(LABELS.astype(np.uint8)), root / "e" / "organs.nrrd")
    return root


def get_failed_sources(root):
    failed = []
    for case in discover_cases(root).cases:
        try:
            case.open().verify()
        except InputError:
            failed.append(case.source)
    return failed


def test_cases_match_read_scans_and_label_maps_are_listed(cohort):
    cases, skipped = discover_cases(cohort)
    assert [case.source for case in cases] == ["c", "a", "b", "d/imaging.nii.gz", "e/imaging.nii.gz"]
    assert [entry.path.name for entry in skipped] == ["mask.dcm", "organs.nii.gz", "organs.nrrd"]
    for case, scan in zip(pickle.loads(pickle.dumps(cases)), read_scans(cohort), strict=True):
        assert case.label == scan.label
        np.testing.assert_array_equal(case.open().hu, scan.hu)


def test_series_in_one_directory_are_separate_cases(tmp_path):
    save(enhanced([ct_slice(hu, (0, 0, z)) for z, hu in enumerate(HU)]), tmp_path / "axial")
    for z, hu in enumerate(HU[:2]):
        save(ct_slice(hu, (0, z, 0), orientation=(1, 0, 0, 0, 0, -1)), tmp_path / f"coronal{z}")
    cases = discover_cases(tmp_path).cases
    assert [(case.source, len(case.open())) for case in cases] == [("axial", 3), (".", 2)]
    assert cases[0].identity != cases[1].identity


@pytest.mark.parametrize("size", [0, 100, 140, 500, 900, 2000])
def test_truncated_slice_fails_only_its_series_and_keeps_the_order(cohort, size):
    identities = [case.identity for case in discover_cases(cohort).cases]
    os.truncate(cohort / "a" / "0001.dcm", size)
    assert get_failed_sources(cohort) == ["a"]
    assert [case.identity for case in discover_cases(cohort).cases] == identities
    with pytest.raises(InputError, match=r"0001\.dcm"):
        read_scans(cohort)
    assert len(read(cohort, series=3)) == 3


def test_truncated_slice_in_a_shared_directory_is_assigned_by_its_header(tmp_path):
    for number in range(2):
        for z, hu in enumerate(HU):
            save(ct_slice(hu, (0, 0, z), SeriesInstanceUID=f"2.25.{number}"), tmp_path / f"{number}{z}.dcm")
    os.truncate(tmp_path / "11.dcm", 2000)
    assert [case.error is None for case in discover_cases(tmp_path).cases] == [True, False]


@pytest.mark.parametrize("size", [0, 50, 2000])
def test_truncated_volume_fails_only_its_case(cohort, size):
    os.truncate(cohort / "d" / "imaging.nii.gz", size)
    assert get_failed_sources(cohort) == ["d/imaging.nii.gz"]


def test_series_with_only_damaged_files_is_a_failed_case(cohort):
    for path in (cohort / "b").iterdir():
        os.truncate(path, 0)
    assert get_failed_sources(cohort) == ["b"]


def test_fingerprint_changes_only_with_the_files_of_its_case(cohort, monkeypatch):
    before = discover_cases(cohort).cases
    (cohort / "a" / "0002.dcm").unlink()
    write_nifti(cohort / "e" / "imaging.nii.gz", HU + 5)
    (cohort / "c" / "notes.txt").write_text("unrelated")
    monkeypatch.chdir(cohort)
    after = discover_cases(Path()).cases
    assert [a.fingerprint == b.fingerprint for a, b in zip(before, after, strict=True)] == [1, 0, 1, 1, 0]


@pytest.mark.parametrize("content", [b"", bytes(3000), b"<html>404</html>"])
@pytest.mark.parametrize("pattern", ["IM{:04d}", "1.2.840.{}", "{}"])
def test_lost_slice_without_extension_is_rejected_by_name(tmp_path, pattern, content):
    for z, hu in enumerate(HU):
        save(ct_slice(hu, (0, 0, z)), tmp_path / pattern.format(z))
    for name in ("LOCKFILE", ".gitkeep", "notes.txt"):
        (tmp_path / name).touch()
    assert len(read(tmp_path)) == 3
    (tmp_path / pattern.format(1)).write_bytes(content)
    with pytest.raises(InputError, match=f"{pattern.format(1)}: is empty or is not DICOM"):
        read(tmp_path)


def test_skipped_scans_give_a_warning_and_a_note(tmp_path):
    write_series(tmp_path / "a", HU)
    write_series(tmp_path / "b", HU, RescaleType="US")
    with pytest.warns(SkippedScanWarning, match=r"3 files.*rescale type US"):
        (scan,) = read_scans(tmp_path)
    assert scan.notes == ["Skipped each input that has rescale type US, not HU: 3."]


def test_label_map_alone_is_rejected(tmp_path):
    write_nifti(tmp_path / "organs.nii", LABELS.astype(np.float32))
    with pytest.raises(InputError, match=r"organs\.nii: is a label map"):
        read(tmp_path)


def test_memory_per_case_excludes_headers_and_pixels(tmp_path):
    write_series(tmp_path / "00", phantom(4))
    discover_cases(tmp_path)
    for index in range(1, 30):
        write_series(tmp_path / f"{index:02d}", phantom(4))
    tracemalloc.start()
    cases = discover_cases(tmp_path).cases
    byte_count = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert byte_count / len(cases) < 8000


@pytest.mark.parametrize("encoding", ["explicit", "deflated", "jpeg-2000"])
def test_zip_archive_reads_like_its_directory(cohort, tmp_path, encoding):
    write_series(cohort / "f", HU, encoding=encoding)
    np.savez(cohort / "g.npz", hu=HU)
    sitk.WriteImage(sitk.GetImageFromArray(HU), cohort / "h.mhd")
    archive = Path(shutil.make_archive(tmp_path / "study", "zip", cohort))
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/a/._0001.dcm", b"\0\5\x16\7")
    assert [c.source for c in discover_cases(archive).cases] == [c.source for c in discover_cases(cohort).cases]
    for zipped, expected in zip(read_scans(archive), read_scans(cohort), strict=True):
        np.testing.assert_array_equal(zipped.hu, expected.hu)
    writer = make_writer(read(archive, series=1), tmp_path, "mean", "mean")
    writer.write(0, HU[0])
    np.testing.assert_array_equal(read(tmp_path / "mean").hu, HU[:1])


def test_damaged_zip_archive_fails_only_its_case(cohort):
    for name in ("x", "y"):
        shutil.make_archive(cohort / name, "zip", write_series(cohort.parent / name, HU))
    os.truncate(cohort / "x.zip", 3000)
    assert get_failed_sources(cohort) == ["x.zip"]
    assert "y.zip" in [case.source for case in discover_cases(cohort).cases]
