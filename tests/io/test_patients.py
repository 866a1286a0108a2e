"""Grouping of scans into patients by header, path and content."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from dicom_cases import phantom, write_series

from diffpost.errors import InputError
from diffpost.io.files import read, read_scans
from diffpost.io.patients import assign_patients
from diffpost.volume.arrays import from_array


def assign_named_files(directory, names, slice_count):
    """Write a different scan under each of `names`, and return their patient numbers in that order."""
    paths = [directory / f"{name}.npy" for name in names.split()]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, phantom(slice_count, seed=seed))
    return assign_patients([read(path) for path in paths])


@pytest.mark.parametrize(
    ("names", "slice_count", "expected"),
    [
        ("case_000/imaging case_001/imaging case_002/imaging", 2, [0, 1, 2]),
        ("alice/ct bob/ct bob/venous", 2, [0, 1, 1]),
        ("alice/foo bob/foo", 2, [0, 1]),
        ("s0001/ct s0002/ct s0003/ct", 1, [0, 1, 2]),
        ("L067/arterial L067/venous L096/arterial", 2, [0, 0, 1]),
        ("full/L067 quarter/L067 full/L096", 2, [0, 0, 1]),
        ("train/alice train/bob val/carol", 2, [0, 1, 2]),
        ("sub-01/ses-1/sub-01_ses-1_ct sub-01/ses-2/sub-01_ses-2_ct sub-02/ses-1/sub-02_ses-1_ct", 2, [0, 0, 1]),
        ("patient1/000 patient1/001 patient1/002 patient2/000", 1, [0, 0, 0, 1]),
        ("L001_slice_000 L001_slice_001 L001_slice_002 L002_slice_000", 1, [0, 0, 0, 1]),
        ("L001_arterial L001_other L001_1mm L002_arterial", 2, [0, 0, 0, 1]),
        ("volume-0 volume-1 volume-2", 2, [0, 1, 2]),
        ("liver_001_0000 liver_002_0000", 2, [0, 1]),
        ("patient0 patient1 patient2", 1, [0, 1, 2]),
        ("a a__2 b__1 c", 1, [0, 0, 1, 2]),
        ("000__x 001__x 002__x", 1, [0, 1, 2]),
        ("alice/ct__1 alice/ct__2 bob/ct__1", 2, [0, 0, 1]),
    ],
)
def test_patients_from_paths(tmp_path, names, slice_count, expected):
    assert assign_named_files(tmp_path, names, slice_count) == expected


@pytest.mark.parametrize(
    ("names", "slice_count"),
    [
        ("000 001 002", 1),
        ("slice_0 slice_1 slice_2", 1),
        ("img7 img19 img40", 1),
        ("L001_17 L001_18 L001_19", 1),
        ("L001_1 L001_2 L002_1", 2),
        ("A1/x A1/y A2/x A2/y", 2),
    ],
)
def test_ambiguous_names_are_rejected_with_the_remedy(tmp_path, names, slice_count):
    with pytest.raises(InputError, match=r"one patient or two.*PATIENT__"):
        assign_named_files(tmp_path, names, slice_count)


def test_copies_in_any_format_and_orientation_are_one_patient(tmp_path):
    hu = phantom(3)
    write_series(tmp_path / "first", hu, PatientID="1")
    write_series(tmp_path / "second", phantom(3, seed=1), PatientID="2")
    write_series(tmp_path / "third", phantom(3, seed=2), PatientID="2")
    np.save(tmp_path / "a.npy", hu)
    shutil.copy(tmp_path / "a.npy", tmp_path / "b.npy")
    nib.Nifti1Image(hu[::-1, ::-1].T, np.eye(4)).to_filename(tmp_path / "c.nii")
    assert assign_patients(read_scans(tmp_path)) == [0, 1, 1, 0, 0, 0]


def test_a_shared_blank_slice_does_not_merge_patients():
    volumes = [np.concatenate([np.full((1, 32, 32), -1000), phantom(1, seed=seed)]) for seed in range(2)]
    assert assign_patients([from_array(volume) for volume in volumes]) == [0, 1]


@pytest.mark.parametrize(("split", "expected"), [("train", 54), ("calib", 12)])
def test_patient_counts_of_real_data(data, split, expected):
    assert len(set(assign_patients(read_scans(data / "ct" / split)))) == expected
